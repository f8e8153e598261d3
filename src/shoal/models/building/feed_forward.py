"""Dense MLPs and mixtures of experts, as most families have them."""

from collections.abc import Sequence

from shoal.checkpoints.tensor import Tensor
from shoal.models.building.builder import Name, Scope
from shoal.models.experts import Experts, TopKRouting
from shoal.models.primitives import Activation, Linear, Mlp

MlpNames = tuple[Name, Name, Name]  # gate, up and down

DENSE: MlpNames = ("mlp.gate_proj", "ffn_gate"), ("mlp.up_proj", "ffn_up"), ("mlp.down_proj", "ffn_down")
_MAX_EXPERTS = 4096


def read_activation(layer: Scope) -> Activation:
    return layer.config.activation("hidden_activation" if layer.config.get("hidden_activation") else "hidden_act")


def read_mlp(layer: Scope, inner: int | None = None, names: MlpNames = DENSE) -> Mlp:
    inner = inner or layer.config.count("intermediate_size")
    gate, up = layer.linear(names[0], inner), layer.linear(names[1], inner)
    return Mlp(up, layer.linear(names[2], layer.builder.width, inner), gate, read_activation(layer))


def read_experts(
    layer: Scope,
    count: int,
    routing: TopKRouting,
    *,
    inner: int | None = None,
    module: str = "mlp",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Experts:
    """The router and the routed experts. `module` holds them in safetensors, where `names` are each expert's parts."""
    config, width = layer.config, layer.builder.width
    if not routing.active <= count <= _MAX_EXPERTS:
        raise config.invalid("num_experts_per_tok", f"at most the number of experts, itself up to {_MAX_EXPERTS},")
    inner = inner or config.count("moe_intermediate_size", config.get("intermediate_size"))
    shapes = (inner, width), (inner, width), (width, inner)
    if layer.builder.is_gguf:
        roles = zip(("gate", "up", "down"), shapes, strict=True)
        weights = [unstack(layer.weight(f"ffn_{role}_exps", count, *shape)) for role, shape in roles]
    else:
        weights = [
            [layer.weight(f"{module}.experts.{each}.{name}", *shape) for each in range(count)]
            for name, shape in zip(names, shapes, strict=True)
        ]
        if any(len({tensor.format for tensor in role}) > 1 for role in weights):
            raise config.invalid("dtype", "one type for all experts")
    activation = read_activation(layer)
    mlps = (Mlp(Linear(up), Linear(down), Linear(gate), activation) for gate, up, down in zip(*weights, strict=True))
    router = Linear(layer.weight((f"{module}.gate", "ffn_gate_inp"), count, width))
    return Experts(router=router, routing=routing, experts=tuple(mlps))


def unstack(stack: Tensor) -> Sequence[Tensor]:
    """Each matrix of a tensor of [experts, outputs, inputs]."""
    return [stack.row_slice(each * stack.shape[1], stack.shape[1]) for each in range(stack.shape[0])]
