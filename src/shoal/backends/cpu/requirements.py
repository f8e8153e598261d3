"""The CPU back end runs every model, and holds the weights in about their stored size."""

import logging
from collections import Counter

from shoal.backends.common.sizing import PAGE
from shoal.backends.common.weight_formats import representable
from shoal.backends.cpu.formats import BLOCK, FORMATS, PANEL, PLANES
from shoal.backends.runtime import Capabilities, Requirements
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model

log = logging.getLogger(__name__)

CAPABILITIES = Capabilities(
    disk_cache=True, draft_heads=True, tensor_split=True, computes_on_own_threads=True, adapters=True, quantised_kv=True
)

_SUPER_BLOCK = 8  # blocks


def requirements(model: Model, device: str) -> Requirements:
    return Requirements(sum(map(held_bytes, model.tensors())), page_size=PAGE)


def held_bytes(tensor: Tensor) -> int:
    """A tensor's size once it is repacked."""
    if tensor.format not in FORMATS or len(tensor.shape) == 1:
        return tensor.size
    format = FORMATS[tensor.format]
    size = _SUPER_BLOCK * PLANES * format.plane_bytes + format.metadata_bytes(_SUPER_BLOCK)
    return tensor.rows * tensor.columns * size // (_SUPER_BLOCK * BLOCK * PANEL)


def with_cpu_formats(model: Model) -> Model:
    """The model with Q8_0 in place of any matrix whose format has no kernel."""
    changed: Counter[str] = Counter()

    def convert(tensor: Tensor) -> Tensor:
        converted = representable(tensor, FORMATS) if len(tensor.shape) > 1 else tensor
        if converted is not tensor:
            changed[tensor.format] += 1
        return converted

    model = model.map(convert)
    for format, count in changed.items():
        log.warning("%d %s tensors become Q8_0, which takes more memory: Shoal has no %s kernel", count, format, format)
    return model
