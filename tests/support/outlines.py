"""Published models as shapes alone, for predictions. Their tensors are in no file."""

from pathlib import Path

from shoal.checkpoints.tensor import FileTensor
from shoal.models.parts import Attention, Experts, Heads, Linear, Mlp, TopKRouting
from shoal.models.spec import Layer, Model, ModelSpec


def dense_2b() -> Model:
    """SmolLM2 1.7B's shape, in Q4_0."""
    return _dense(ModelSpec("llama", 24, 2048, 8192, 32, 32, 49152, 8192))


def dense_70b() -> Model:
    """Llama 3.3 70B's shape, in Q4_0."""
    return _dense(ModelSpec("llama", 80, 8192, 28672, 64, 8, 128256, 131072))


def moe_120b() -> Model:
    """gpt-oss-120b's shape, with its experts in MXFP4 and the rest in Q8_0."""
    spec = ModelSpec("gpt_oss", 36, 2880, 2880, 64, 8, 201088, 131072)

    def layer() -> Layer:
        router, experts = _linear(128, spec.width, "F32"), tuple(_mlp(spec, "MXFP4") for _ in range(128))
        mlp = Experts(router=router, routing=TopKRouting(active=4), experts=experts)
        return Layer(mixer=_attention(spec, 64, "Q8_0"), mlp=mlp)

    return _model(spec, [layer() for _ in range(spec.layers)], "Q8_0")


def _dense(spec: ModelSpec) -> Model:
    size = spec.width // spec.heads
    layers = [Layer(mixer=_attention(spec, size, "Q4_0"), mlp=_mlp(spec, "Q4_0")) for _ in range(spec.layers)]
    return _model(spec, layers, "Q4_0")


def _model(spec: ModelSpec, layers: list[Layer], format: str) -> Model:
    embedding, head = (_linear(spec.vocabulary, spec.width, format) for _ in range(2))
    return Model(spec=spec, embedding=embedding.weight, layers=tuple(layers), head=head)


def _attention(spec: ModelSpec, size: int, format: str) -> Attention:
    query, key, value = (_linear(n * size, spec.width, format) for n in (spec.heads, spec.kv_heads, spec.kv_heads))
    heads = Heads(count=spec.heads, kv_count=spec.kv_heads, size=size, scale=1.0)
    output = _linear(spec.width, spec.heads * size, format)
    return Attention(heads=heads, query=query, key=key, value=value, output=output)


def _mlp(spec: ModelSpec, format: str) -> Mlp:
    up, gate = (_linear(spec.mlp_width, spec.width, format) for _ in range(2))
    return Mlp(up, _linear(spec.width, spec.mlp_width, format), gate, "silu")


def _linear(rows: int, columns: int, format: str) -> Linear:
    return Linear(FileTensor("outline", format, (rows, columns), Path(), 0))
