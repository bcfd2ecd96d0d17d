"""Label formats: each module reads into the dataset type and writes out of it."""
