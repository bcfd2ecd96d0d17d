"""Training a detector: data, augmentation, recipes, the loop and the run folder."""
