"""The Python API. Its public names are in `shoal` itself."""
