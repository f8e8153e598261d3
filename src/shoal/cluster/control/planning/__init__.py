"""Chooses a split and places a model on the nodes. Nothing here does any I/O."""
