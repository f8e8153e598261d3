"""Readers for the dense MLPs and mixtures of experts of most families."""

from collections.abc import Sequence

from shoal.checkpoints.tensor import Tensor
from shoal.models.building.builder import Name, Scope
from shoal.models.parts import Activation, Experts, Linear, Mlp, TopKRouting

MlpNames = tuple[Name, Name, Name]  # gate, up and down

DENSE: MlpNames = ("mlp.gate_proj", "ffn_gate"), ("mlp.up_proj", "ffn_up"), ("mlp.down_proj", "ffn_down")
_MAX_EXPERTS = 4096
# Granite's names for stacks of experts, and mlx-lm's for those with no gate.
_OTHER_STACKS = {
    "gate_up": ("input_linear.weight",),
    "up": ("switch_mlp.fc1.weight",),
    "down": ("output_linear.weight", "switch_mlp.fc2.weight"),
}


def read_activation(layer: Scope) -> Activation:
    return layer.config.activation(layer.config.either("hidden_activation", "hidden_act"))


def read_mlp(layer: Scope, inner: int | None = None, names: MlpNames = DENSE) -> Mlp:
    inner = inner or layer.config.count("intermediate_size")
    gate, up = layer.linear(names[0], inner), layer.linear(names[1], inner)
    return Mlp(up, layer.linear(names[2], layer.builder.width, inner), gate, read_activation(layer))


def shared_names(module: str) -> MlpNames:
    """The names of a shared expert's linears. `module` is the expert's name in safetensors."""
    gate, up, down = ((f"{module}.{role}_proj", f"ffn_{role}_shexp") for role in ("gate", "up", "down"))
    return gate, up, down


def read_experts(
    layer: Scope,
    count: int,
    routing: TopKRouting,
    *,
    inner: int | None = None,
    module: str = "mlp",
    names: tuple[str | None, str, str] = ("gate_proj", "up_proj", "down_proj"),
    router: str = "gate",
    width: int | None = None,
    activation: Activation | None = None,
) -> Experts:
    """Read the router and the routed experts, which may be stored separately, stacked, or with gate and up fused.

    In safetensors, `module` holds them and `names` are each expert's gate, up and down. The first is None for experts
    with no gate. `width` is that of the experts' inputs, if it is not the model's.
    """
    config, width = layer.config, width or layer.builder.width
    if not routing.active <= count <= _MAX_EXPERTS:
        raise config.invalid("num_experts_per_tok", f"at most the number of experts, itself up to {_MAX_EXPERTS},")
    inner = inner or config.count("moe_intermediate_size", config.get("intermediate_size"))

    def matrices(role: str, name: str, *shape: int) -> Sequence[Tensor]:
        if stack := _stack(layer, module, role, count, *shape):
            return stack.unstack()
        each = [layer.weight(_within(module, f"experts.{index}.{name}"), *shape) for index in range(count)]
        if len({tensor.format for tensor in each}) > 1:
            raise config.invalid("dtype", "one type for all experts")
        return each

    gates: Sequence[Tensor | None]
    if names[0] and (both := _stack(layer, module, "gate_up", count, 2 * inner, width)):
        gates, ups = ([both.row_slice((2 * each + half) * inner, inner) for each in range(count)] for half in (0, 1))
    else:
        gates = matrices("gate", names[0], inner, width) if names[0] else [None] * count
        ups = list(matrices("up", names[1], inner, width))
    activation = activation or read_activation(layer)
    mlps = (
        Mlp(Linear(up), Linear(down), Linear(gate) if gate else None, activation)
        for gate, up, down in zip(gates, ups, matrices("down", names[2], width, inner), strict=True)
    )
    weight = layer.weight((_within(module, router), "ffn_gate_inp"), count, layer.builder.width)
    return Experts(router=Linear(weight), routing=routing, experts=tuple(mlps))


def _stack(layer: Scope, module: str, role: str, *shape: int) -> Tensor | None:
    """The tensor that stacks all experts' matrices for one role, such as "up", if the checkpoint has one."""
    if layer.builder.is_gguf:
        name = f"ffn_{role}_exps"
        return layer.weight(name, *shape) if role != "gate_up" or layer.has(name) else None
    names = [f"experts.{role}_proj", f"experts.{role}_proj.weight", f"switch_mlp.{role}_proj.weight"]
    names.append(f"experts.switch_glu.{role}_proj.weight")  # mlx-lm's, for Gemma 4
    for name in (*names, *_OTHER_STACKS.get(role, ())):
        if stored := layer.shape(_within(module, name)):
            if name == names[0] and shape != stored == (shape[0], shape[2], shape[1]):  # as Qwen3-VL's are published
                return layer.tensor(_within(module, name), *stored).transposed()
            return layer.tensor(_within(module, name), *shape)
    return None


def _within(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name
