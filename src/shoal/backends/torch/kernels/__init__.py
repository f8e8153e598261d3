"""Triton kernels, for NVIDIA's and AMD's cards.

They are written so that a token's result doesn't depend on its batch. A sum that is divided among thread blocks is
divided at places that depend only on the model and the token's position, and its parts are added in order. A large step
leaves the sum in one block, which adds the same parts in the same order.
"""
