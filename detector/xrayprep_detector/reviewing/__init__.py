"""Finding likely label errors, and the images to label next."""
