"""From a dataset to an output folder: planning files, making them, and adding batches up."""
