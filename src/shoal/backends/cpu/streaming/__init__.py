"""Runs a stage whose routed experts, and tables of embeddings, stay in the model's files."""
