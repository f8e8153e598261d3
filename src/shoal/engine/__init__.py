"""Continuous batching: the scheduler, its pages, and the thread that owns each model."""
