"""The chaos soak: `python -m tests.soak --help`."""
