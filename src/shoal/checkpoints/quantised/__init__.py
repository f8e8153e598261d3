"""Quantised checkpoints that store a weight's codes and scales apart.

Each such group of tensors is joined into one lazy tensor, in float32 or in one of the block formats.
"""
