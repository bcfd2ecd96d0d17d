"""Non-maximum suppression, for those who call a network's `predict` themselves."""

from xrayprep_detector.boxes import Detections, suppress

__all__ = ["Detections", "suppress"]
