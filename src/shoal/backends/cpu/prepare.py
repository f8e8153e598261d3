"""The CPU back end runs every model, and holds the weights in about their stored size."""

from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import PAGE
from shoal.backends.cpu.formats import BLOCK, FORMATS, PANEL, PLANES
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model

_SUPER_BLOCK = 8


def prepare(model: Model, device: str) -> Preparation:
    return Preparation(sum(map(held_bytes, model.tensors())), page_size=PAGE)


def held_bytes(tensor: Tensor) -> int:
    if tensor.format not in FORMATS or len(tensor.shape) == 1:
        return tensor.size
    format = FORMATS[tensor.format]
    size = _SUPER_BLOCK * PLANES * format.plane_bytes + format.metadata_bytes(_SUPER_BLOCK)
    return tensor.rows * tensor.columns * size // (_SUPER_BLOCK * BLOCK * PANEL)
