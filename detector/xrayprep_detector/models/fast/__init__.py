"""Faster forms of a folded network's layers, for inference on the CPU."""
