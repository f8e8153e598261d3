"""Kernels that carry a state from token to token.

Each takes one token at a time, with the same operations in prefill and decode, so the chunking changes no bit. A task
keeps its part of one sequence's state in registers or the L1 cache for all of a span's tokens.
"""
