"""From an image to its detections, in NumPy, with any backend."""
