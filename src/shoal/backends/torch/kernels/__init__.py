"""Triton kernels, for NVIDIA's and AMD's cards.

They are written so that a token's result doesn't depend on its batch. A sum that is divided among thread blocks is
divided at places that depend only on the model and the token's position, and its parts are added in order. A large step
leaves the sum in one block, which adds the same parts in the same order.
"""

import torch

# For every launch. A compiler could otherwise fuse a product and a sum in one variant of a kernel, and not in another.
UNFUSED = {"enable_fp_fusion": False}


def is_amd() -> bool:
    return torch.version.hip is not None
