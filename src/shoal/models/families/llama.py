"""Llama, and its close relatives Mistral, Mixtral, Phi-3 and SmolLM3."""

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import VISION_PREFIXES, Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import DENSE, read_activation, read_experts, read_mlp
from shoal.models.parts import Experts, Mlp, TopKRouting
from shoal.models.spec import Layer, Model


def _llama(builder: ModelBuilder, *, windowed: bool = False) -> Model:
    def layer(scope: Scope) -> Layer:
        mixer = read_attention(scope, read_heads(scope, windowed=is_windowed(scope, windowed)), gguf_interleaved=True)
        mlp = _experts(scope) if scope.config.get("num_local_experts") else read_mlp(scope)
        return pre_norm_layer(scope, mixer, mlp)

    return builder.model(layer)


def _mistral(builder: ModelBuilder) -> Model:
    return _llama(builder, windowed=True)


def _experts(layer: Scope) -> Experts:
    count = layer.config.count("num_local_experts")
    routing = TopKRouting(active=layer.config.count("num_experts_per_tok"))
    if layer.has("block_sparse_moe.gate"):
        return read_experts(layer, count, routing, module="block_sparse_moe", names=("w1", "w3", "w2"))
    return read_experts(layer, count, routing)


def _phi3(builder: ModelBuilder) -> Model:
    def layer(scope: Scope) -> Layer:
        inner = scope.config.count("intermediate_size")
        gate, up = scope.fused(("mlp.gate_up_proj", "ffn_up"), inner, inner)
        mlp = Mlp(up, scope.linear(DENSE[2], builder.width, inner), gate, read_activation(scope))
        return pre_norm_layer(scope, read_attention(scope, read_heads(scope, windowed=is_windowed(scope, True))), mlp)

    return builder.model(layer)


def _smollm3(builder: ModelBuilder) -> Model:
    config = builder.config
    listed, interval = config.items("no_rope_layers"), config.count("no_rope_layer_interval", 4)

    def layer(scope: Scope) -> Layer:
        # Despite its name, the list has 1 for a layer with RoPE.
        rotary = bool(listed[scope.index] if scope.index < len(listed) else (scope.index + 1) % interval)
        windowed = is_windowed(scope, bool(config.get("use_sliding_window")) and not rotary)
        mixer = read_attention(scope, read_heads(scope, windowed=windowed, rotary=rotary), gguf_interleaved=True)
        return pre_norm_layer(scope, mixer, read_mlp(scope))

    return builder.model(layer)


_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}

# Llama, Mistral and Mixtral are all "llama" in GGUF.
FAMILIES = {
    "llama": Family(_llama, gguf="llama", wrappers=("idefics3", "llava")),
    "mistral": Family(_mistral, _MISTRAL | {"sliding_window": 4096}, wrappers=("mistral3",), unused=VISION_PREFIXES),
    "mixtral": Family(_mistral, _MIXTRAL),
    "phi3": Family(_phi3, {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, gguf="phi3"),
    "smollm3": Family(
        _smollm3, {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}, gguf="smollm3"
    ),
}
