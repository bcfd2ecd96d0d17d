"""What runs a network: torch, ONNX Runtime, and the optional CPU acceleration."""
