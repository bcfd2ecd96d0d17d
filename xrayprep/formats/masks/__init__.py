"""Mask images: a picture of the same size whose pixel values are classes."""
