"""xrayprep."""
