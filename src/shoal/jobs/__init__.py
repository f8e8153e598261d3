"""Batch jobs: input readers, the durable store, and the runner."""
