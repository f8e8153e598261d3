"""OpenVINO runs the models whose every mixer is attention with a cache of its own."""

from collections.abc import Iterator

from shoal.backends.common import affine
from shoal.backends.common.preparation import Preparation, cpu_only_refusal, float_bytes
from shoal.backends.common.sizing import PAGE
from shoal.models.mixers import GatedDelta, LatentAttention, Mamba2, ShortConv
from shoal.models.spec import Model

_MIXERS: dict[type, str] = {
    LatentAttention: "latent attention",
    ShortConv: "short convolutions",
    GatedDelta: "Gated DeltaNet layers",
    Mamba2: "Mamba-2 layers",
}


def prepare(model: Model, device: str) -> Preparation:
    parts = " or ".join(dict.fromkeys(_unsupported_parts(model)))
    refusal = f"the openvino back end can't run {model.spec.architecture}'s {parts}" if parts else None
    refusal = refusal or cpu_only_refusal(model, "openvino")
    # OpenVINO keeps the graph's weights beside its own rearranged copy.
    weights = 2 * sum(affine.held_bytes(tensor, float_bytes(device)) for tensor in model.tensors())
    is_paged = model.spec.causal and not device.startswith("NPU")
    page_size = (32 if device == "CPU" else PAGE) if is_paged else None
    return Preparation(weights, page_size=page_size, frees_windows=False, refusal=refusal)


def _unsupported_parts(model: Model) -> Iterator[str]:
    if model.layer_embeddings:
        yield "per-layer embeddings"
    if model.spec.unsplit_tokens:
        yield "bidirectional attention within pictures"
    for layer in model.layers:
        if type(layer.mixer) in _MIXERS:
            yield _MIXERS[type(layer.mixer)]
        if layer.heads and layer.heads.position_bias:
            yield "relative position bias"
        if layer.heads and layer.heads.window and not model.spec.causal:
            yield "two-sided windows"
        if layer.heads and layer.heads.kv_layer is not None:
            yield "shared KV"
