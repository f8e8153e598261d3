"""Loading and unloading models, and the thread that owns each."""
