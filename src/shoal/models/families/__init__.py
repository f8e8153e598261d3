"""One module for a model family or a few close relatives."""
