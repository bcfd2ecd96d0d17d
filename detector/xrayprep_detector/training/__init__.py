"""Training a detector: data, augmentation, recipes, the loop and the run folder."""

from xrayprep_detector.extras import require

require("detector", "training")
