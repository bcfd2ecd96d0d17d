"""From a `SRC` on disk to a dataset: listing files, finding images, checking labels."""
