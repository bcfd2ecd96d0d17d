"""COCO instances JSON."""
