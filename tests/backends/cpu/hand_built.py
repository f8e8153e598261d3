"""Small models that between them have every kind of attention and feed-forward layer, at awkward sizes."""

from dataclasses import replace

from shoal.models.parts import Attention, DenseAndExperts, Experts, Heads, LatentAttention, Rope, TopKRouting
from shoal.models.spec import Layer, LayerEmbeddings, LayerInput, Model
from tests.backends.cpu.support import SPEC

NAN_TOKEN = 260  # its embedding is infinite, which the first norm turns to NaN


def _rope(dimensions, **options):
    return Rope(tuple(1.5**-index for index in range(dimensions // 2)), **options)


def _attention(make, format, width, heads, bias=False):
    inner, stores = heads.count * heads.size, heads.kv_layer is None
    key, value = (make.linear(format, heads.kv_count * heads.size, width, bias) if stores else None for _ in range(2))
    query, output = make.linear(format, inner, width, bias), make.linear(format, width, inner, bias)
    return Attention(heads=heads, query=query, key=key, value=value, output=output)


def _model(make, width, layers, layer_embeddings=None, **settings):
    rows = make.activations(NAN_TOKEN + 1, width)
    rows[NAN_TOKEN] = float("inf")
    return Model(
        spec=replace(SPEC, layers=len(layers), width=width, vocabulary=len(rows), **settings),
        embedding=make.floats(rows, "BF16"),
        layer_embeddings=layer_embeddings,
        layers=tuple(replace(layer, mixer_norm=make.norm(width), mlp_norm=make.norm(width)) for layer in layers),
        final_norm=make.norm(width),
        head=make.linear("BF16", len(rows), width),
    )


def shared_kv(make):
    """As Gemma 4: two cache groups, heads of 512, shared KV, keys as values, and inputs for each layer."""
    width, size = 50, 7

    def layer(heads):
        norms = {f"{name}_norm": make.norm(heads.size) for name in ("query", "key", "value")}
        mixer = _attention(make, "BF16", width, replace(heads, **norms))
        routing = TopKRouting(active=2, expert_scales=make.vector(5))
        mlps = tuple(make.mlp("BF16", width, 20) for _ in range(5))
        experts = Experts(router=make.linear("BF16", 5, width), routing=routing, experts=mlps)
        names = "dense_norm", "after_dense", "router_norm", "experts_norm", "after_experts"
        mlp = DenseAndExperts(
            dense=make.mlp("BF16", width, 70), experts=experts, **{n: make.norm(width) for n in names}
        )
        gate, output = make.linear("BF16", size, width), make.linear("BF16", width, size)
        return Layer(
            mixer=mixer if heads.window else replace(mixer, value=mixer.key),
            after_mixer=make.norm(width),
            mlp=mlp,
            input=LayerInput(gate=gate, activation="gelu_tanh", output=output, norm=make.norm(width)),
            output_scale=make.norm(1).weight,
        )

    local = Heads(count=3, kv_count=1, size=24, scale=0.2, rope=_rope(24), window=40)
    wide = Heads(count=4, kv_count=1, size=512, scale=0.05, rope=_rope(128))
    layers = [layer(heads) for heads in (local, local, wide, replace(local, kv_layer=1), replace(wide, kv_layer=2))]
    table, projection = make.matrix("BF16", NAN_TOKEN + 1, 5 * size), make.linear("BF16", 5 * size, width)
    inputs = LayerEmbeddings(table=table, projection=projection, norm=make.norm(size, group=size), size=size)
    return _model(make, width, layers, inputs, logit_cap=2.0)


def sinks(make):
    """As gpt-oss, with a gate on the heads and a query scale that grows as well."""
    width = 64

    def layer(window):
        rope = _rope(16, growth=(0.3, 50))
        heads = Heads(count=8, kv_count=2, size=16, scale=0.25, rope=rope, window=window, sinks=make.vector(8))
        mixer = replace(_attention(make, "BF16", width, heads, bias=True), gate=make.linear("BF16", 128, width))
        mlps = tuple(make.mlp("MXFP4", width, 96, bias=True, activation="quick_gelu", clamp=1.5) for _ in range(6))
        router = make.linear("BF16", 6, width, bias=True)
        return Layer(mixer=mixer, mlp=Experts(router=router, routing=TopKRouting(active=3), experts=mlps))

    return _model(make, width, [layer(128), layer(None)], residual_scale=0.7, logit_scale=0.5)


def latent(make, count=5, rotary=6, latent_size=42):
    """As DeepSeek, with Nemotron's ungated experts in a narrower space and Qwen's gated shared expert."""
    width = 50

    def linear(rows, columns=width):
        return make.linear("BF16", rows, columns)

    def layer():
        size = rotary + latent_size
        mixer = LatentAttention(
            heads=Heads(count=count, kv_count=1, size=size, scale=0.3, rope=_rope(rotary), latent_size=latent_size),
            query_down=(linear(20), make.norm(20)),
            query=linear(count * 10, 20),
            query_rope=linear(count * rotary, 20),
            latent=linear(latent_size),
            latent_norm=make.norm(latent_size),
            key_rope=linear(rotary),
            key_up=make.floats(make.activations(count * latent_size, 10) / latent_size**0.5, "BF16"),
            value_up=linear(count * 12, latent_size).weight,
            output=linear(width, count * 12),
        )
        bias = make.floats(make.activations(12) / 10)
        experts = Experts(
            router=linear(12),
            routing=TopKRouting(active=3, scoring="sigmoid", selection_bias=bias, groups=4, active_groups=2, scale=2.5),
            experts=tuple(make.mlp("BF16", 24, 20, gate=None, activation="relu2") for _ in range(12)),
            shared=make.mlp("BF16", width, 20),
            shared_gate=linear(1),
            latent=(linear(24), linear(width, 24)),
        )
        return Layer(mixer=mixer, mlp=experts)

    return _model(make, width, [layer(), layer()])


def wide_latent(make):
    """DeepSeek V3's own attention sizes."""
    return latent(make, count=128, rotary=64, latent_size=512)


def one_head(make, kv_type):
    """Cheap enough for a long context under an emulator."""
    heads = Heads(count=1, kv_count=1, size=32, scale=0.2, rope=_rope(32), kv_type=kv_type)
    layer = Layer(mixer=_attention(make, "BF16", 32, heads), mlp=make.mlp("Q4_0", 32, 32))
    return _model(make, 32, [layer], context=4096)
