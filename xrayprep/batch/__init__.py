"""Running work over many files: workers, atomic writes, ownership and resume."""
