"""`xrayprep export`."""


def command() -> None:
    """Write a model as ONNX, which `detect` and `evaluate` run without torch."""
    raise NotImplementedError
