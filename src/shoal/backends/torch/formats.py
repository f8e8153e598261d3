"""Block formats as the CUDA matmul reads them: each field of the blocks in an array of its own, with codes in order.

GGUF's blocks of 17, 18, 34 or 210 bytes are aligned to nothing, so a GPU could only read them a byte at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.affine import in_order, q4_k_scales
from shoal.checkpoints.blocks import FLOAT_FORMATS, Bytes, block_shape
from shoal.checkpoints.tensor import Tensor

Planes = dict[str, NDArray[Any]]

BITS = {"Q4_0": 4.5, "Q4_K": 4.625, "Q6_K": 6.5625, "Q8_0": 8.5, "MXFP4": 4.25}  # for each weight, with its scales


def representable(tensor: Tensor) -> Tensor:
    return tensor if tensor.format in (*FLOAT_FORMATS, *BITS) else tensor.quantised("Q8_0")


def stacked_planes(tensors: Sequence[Tensor]) -> Planes:
    """Of the rows of several matrices that have one of the formats in `BITS`."""
    format = tensors[0].format
    runs = (run.reshape(-1, block_shape(format)[1]) for tensor in tensors for _, run in tensor.row_chunks())
    parts = [_planes(blocks, format) for blocks in runs]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _planes(blocks: Bytes, format: str) -> Planes:
    def halves(fields: Bytes) -> NDArray[np.float16]:
        return fields.copy().view(np.float16)

    if format == "Q4_0":
        return {"codes": in_order(blocks[:, 2:]), "scales": halves(blocks[:, :2])}
    if format == "Q8_0":
        return {"codes": blocks[:, 2:].view(np.int8), "scales": halves(blocks[:, :2])}
    if format == "MXFP4":
        return {"codes": in_order(blocks[:, 1:]), "scales": blocks[:, :1]}
    if format == "Q4_K":
        codes, (scales, minimums) = in_order(blocks[:, 16:].reshape(-1, 32)), q4_k_scales(blocks)
        return {"codes": codes, "scales": scales, "extra": minimums, "factors": halves(blocks[:, :4])}
    # In Q6_K, byte i of 32 has the top two bits of weights i, i + 32, i + 64 and i + 96.
    shifts = np.arange(0, 8, 2, dtype=np.uint8)
    tops = (blocks[:, 128:192].reshape(-1, 1, 32) >> shifts[:, None] & 3).reshape(-1, 4)
    return {
        "codes": in_order(blocks[:, :128].reshape(-1, 64)),
        "scales": blocks[:, 192:208].view(np.int8),
        "extra": tops[:, 0] | tops[:, 1] << 2 | tops[:, 2] << 4 | tops[:, 3] << 6,
        "factors": halves(blocks[:, 208:]),
    }
