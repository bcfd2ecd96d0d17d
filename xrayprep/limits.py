"""Sizes past which input is refused before it is decoded."""

MAX_PIXELS = 500_000_000
"""Pixels in one image, counting every page that is read."""

MAX_IMAGE_BYTES = 4 * 2**30
"""Bytes in one image file."""

MAX_LABEL_BYTES = 2**30
"""Bytes in one label file."""

MAX_NESTING = 100
"""Levels of lists and objects in a label file's key that is carried along."""

MAX_COORDINATE = 1e9
"""Distance of a shape's point from the origin, in pixels."""
