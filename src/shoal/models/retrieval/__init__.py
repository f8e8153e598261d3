"""Embedders and rerankers: encoders, and language models that are read in another way."""
