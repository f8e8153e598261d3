"""The OpenVINO back end runs the models in which every mixer is plain attention with its own KV cache."""

from collections.abc import Iterator

from shoal.backends.common.sizing import PAGE
from shoal.backends.common.weight_formats import affine_bytes
from shoal.backends.runtime import Capabilities, Requirements
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Attention, GatedDelta, LatentAttention, Mamba2, ShortConv
from shoal.models.spec import Model

CAPABILITIES = Capabilities()

_UNSUPPORTED_MIXERS: dict[type, str] = {
    LatentAttention: "latent attention",
    ShortConv: "short convolutions",
    GatedDelta: "Gated DeltaNet layers",
    Mamba2: "Mamba-2 layers",
}


def requirements(model: Model, device: str) -> Requirements:
    parts = " or ".join(dict.fromkeys(_unsupported_parts(model)))
    refusal = f"the openvino back end can't run {model.spec.architecture}'s {parts}" if parts else None
    refusal = refusal or CAPABILITIES.refusal(model, "openvino")

    def held_bytes(tensor: Tensor) -> int:
        return 2 * affine_bytes(tensor, device)  # OpenVINO keeps the graph's weights as well as its own rearranged copy

    weights = sum(map(held_bytes, model.tensors()))
    is_paged = model.spec.causal and not device.startswith("NPU")
    page_size = (32 if device == "CPU" else PAGE) if is_paged else None
    return Requirements(weights, held_bytes, page_size=page_size, frees_windows=False, refusal=refusal)


def _unsupported_parts(model: Model) -> Iterator[str]:
    if model.layer_embeddings:
        yield "per-layer embeddings"
    if model.spec.unsplit_tokens:
        yield "bidirectional attention within pictures"
    if model.spec.deep_layers:
        yield "picture rows at several layers"
    for layer in model.layers:
        if type(layer.mixer) in _UNSUPPORTED_MIXERS:
            yield _UNSUPPORTED_MIXERS[type(layer.mixer)]
        if layer.heads and layer.heads.score_cap:
            yield "capped attention scores"
        if isinstance(mixer := layer.mixer, Attention) and mixer.gate and mixer.gate.weight.rows == mixer.heads.count:
            yield "gate for each head"
        if layer.heads and layer.heads.position_bias:
            yield "relative position bias"
        if layer.heads and layer.heads.window and not model.spec.causal:
            yield "two-sided windows"
        if layer.heads and layer.heads.kv_layer is not None:
            yield "shared KV"
