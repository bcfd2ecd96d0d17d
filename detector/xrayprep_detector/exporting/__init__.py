"""Writing a checkpoint as ONNX."""
