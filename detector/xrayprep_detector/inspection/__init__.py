"""Around `detect`: taking images in, measuring and judging defects, and saving the answers."""
