"""The CPU back end runs every model, and holds the weights in about their stored size."""

import logging
from collections import Counter
from dataclasses import replace

from shoal.backends.common.sizing import PAGE
from shoal.backends.packing.formats import BLOCK, held_bytes, packable
from shoal.backends.runtime import Capabilities, Requirements
from shoal.checkpoints.blocks import FLOAT_FORMATS, Q14
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Linear
from shoal.models.spec import Model, Sample, parts_in

log = logging.getLogger(__name__)

CAPABILITIES = Capabilities(
    same_bits=True,
    disk_cache=True,
    weights_on_disk=True,
    draft_heads=True,
    tensor_split=True,
    computes_on_own_threads=True,
    adapters=True,
    quantised_kv=True,
    streams=True,
)


def requirements(model: Model, device: str) -> Requirements:
    tower = model.vision and with_integer_layers(model.vision)
    held = replace(with_integer_layers(model), vision=tower)
    return Requirements(sum(map(held_bytes, held.tensors())), held_bytes, page_size=PAGE)


def with_cpu_formats(model: Model) -> Model:
    """The model with Q8_0 in place of any matrix whose format has no kernel."""
    changed: Counter[str] = Counter()

    def convert(tensor: Tensor) -> Tensor:
        converted = packable(tensor)
        if converted is not tensor:
            changed[tensor.format] += 1
        return converted

    model = model.map(convert)
    for format, count in changed.items():
        log.warning("%d %s tensors become Q8_0, which takes more memory: Shoal has no kernel for them", count, format)
    return model


def with_integer_layers(model: Model) -> Model:
    """An embedder, a reranker or a vision tower with Q14 in place of its layers' matrices of floats.

    Q8_0 would be faster still, but takes the embeddings of very short texts below a cosine similarity of 0.999.
    """
    if model.spec.causal and isinstance(model.spec.readout, Sample):
        return model
    weights = {linear.weight for linear in parts_in(model.layers, Linear)}
    wanted = {each for each in weights if each.format in FLOAT_FORMATS and each.columns % BLOCK == 0}
    return model.map(lambda tensor: tensor.quantised(Q14) if tensor in wanted else tensor)
