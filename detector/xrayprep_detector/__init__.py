"""Defect detectors: models, training, evaluation and inference."""
