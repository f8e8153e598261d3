"""Readers for the recurrent mixers: Gated DeltaNet, Mamba-2, and the convolution that they start with."""

import math
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models import maths
from shoal.models.building.builder import Name, Scope, linear_rows
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Activation, Convolution, DeltaRule, GatedDelta, Linear, Mamba2, StateSpace


def negative_exp(logarithms: Floats) -> Floats:
    return np.array([-maths.exp(each) for each in logarithms.ravel().tolist()], np.float32)


def read_convolution(layer: Scope, name: Name, columns: int, taps: int, activation: Activation | None) -> Convolution:
    stem = layer.choose(name)
    bias = layer.tensor(f"{stem}.bias", columns) if layer.shape(f"{stem}.bias") else None
    return Convolution(layer.squeezed(f"{stem}.weight", columns, taps), bias, activation)


def read_gated_delta(layer: Scope, *, gguf_tiled: bool) -> GatedDelta:
    """`gguf_tiled` says that the family's GGUF files have their value heads in the order of `DeltaRule.tiled`."""
    config = layer.config
    key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise config.invalid("linear_num_value_heads", "a multiple of the key heads")
    decay_rate, step_bias = _read_decay(layer, "linear_attn", value_heads)
    scan = DeltaRule(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=config.count("linear_key_head_dim"),
        value_size=config.count("linear_value_head_dim"),
        decay_rate=decay_rate,
        step_bias=step_bias,
        tiled=gguf_tiled and layer.builder.is_gguf,
    )
    (qkv, gate), (beta, step) = _qkv_and_gate(layer, scan), _beta_and_step(layer, scan)
    taps, activation = config.count("linear_conv_kernel_dim"), config.activation("hidden_act")
    return GatedDelta(
        qkv=qkv,
        gate=gate,
        beta=beta,
        step=step,
        convolution=read_convolution(layer, ("linear_attn.conv1d", "ssm_conv1d"), qkv.weight.rows, taps, activation),
        scan=scan,
        norm=layer.norm(("linear_attn.norm", "ssm_norm"), scan.value_size, group=scan.value_size, offset=False),
        output=layer.linear(("linear_attn.out_proj", "ssm_out"), layer.builder.width, gate.weight.rows),
    )


def _qkv_and_gate(layer: Scope, scan: DeltaRule) -> list[Linear]:
    keys, values = scan.key_heads * scan.key_size, scan.value_heads * scan.value_size
    if layer.has(name := ("linear_attn.in_proj_qkvz", "ssm_in")):
        whole = layer.linear(name, 2 * keys + 2 * values)
        query, key, value, gate = _rows_by_key_head(scan, keys, keys, values, values)
        return [linear_rows(whole, query + key + value), linear_rows(whole, gate)]
    if layer.has("attn_qkv_gate"):
        return layer.fused("attn_qkv_gate", 2 * keys + values, values)
    qkv = layer.linear(("linear_attn.in_proj_qkv", "attn_qkv"), 2 * keys + values)
    return [qkv, layer.linear(("linear_attn.in_proj_z", "attn_gate"), values)]


def _beta_and_step(layer: Scope, scan: DeltaRule) -> list[Linear]:
    heads = scan.value_heads
    if layer.has(name := ("linear_attn.in_proj_ba", "ssm_ba")):
        whole = layer.linear(name, 2 * heads)
        return [linear_rows(whole, rows) for rows in _rows_by_key_head(scan, heads, heads)]
    if layer.has("ssm_beta_alpha"):
        return layer.fused("ssm_beta_alpha", heads, heads)
    beta = layer.linear(("linear_attn.in_proj_b", "ssm_beta"), heads)
    return [beta, layer.linear(("linear_attn.in_proj_a", "ssm_alpha"), heads)]


def _rows_by_key_head(scan: DeltaRule, *sizes: int) -> list[list[int]]:
    """The rows of each part of a fused Qwen3-Next tensor, which is laid out by key head and then by part."""
    rows = np.arange(sum(sizes)).reshape(scan.key_heads, -1)
    return [part.ravel().tolist() for part in np.split(rows, np.cumsum(sizes[:-1]) // scan.key_heads, axis=1)]


def read_mamba2(
    layer: Scope, module: str, *, heads: int, head_size: int, groups: int, state_width: int, taps: int
) -> Mamba2:
    """`module` is the mixer's name in safetensors."""
    config, inner = layer.config, heads * head_size
    if heads % groups:
        raise config.invalid(config.either("mamba_n_groups", "n_groups"), f"a divisor of {heads}")
    convolved = inner + 2 * groups * state_width
    gate, xbc, step = layer.fused((f"{module}.in_proj", "ssm_in"), inner, convolved, heads)
    decay_rate, step_bias = _read_decay(layer, module, heads)
    scan = StateSpace(
        heads=heads,
        head_size=head_size,
        groups=groups,
        state_width=state_width,
        decay_rate=decay_rate,
        step_bias=step_bias,
        skip=layer.squeezed((f"{module}.D", "ssm_d"), heads),
        step_limits=_step_limits(config),
    )
    activation = config.activation(config.either("mamba_hidden_act", "hidden_act"))
    norm = layer.norm((f"{module}.norm", "ssm_norm"), inner, group=inner // groups)
    return Mamba2(
        xbc=xbc,
        gate=gate,
        step=step,
        convolution=read_convolution(layer, (f"{module}.conv1d", "ssm_conv1d"), convolved, taps, activation),
        scan=scan,
        norm=norm,
        output=layer.linear((f"{module}.out_proj", "ssm_out"), layer.builder.width, inner),
    )


def _read_decay(layer: Scope, module: str, heads: int) -> tuple[Tensor, Tensor]:
    """Each head's rate of decay, and the bias of its step."""
    rate = layer.squeezed((f"{module}.A_log", "ssm_a"), heads)
    bias = layer.tensor((f"{module}.dt_bias", "ssm_dt.bias"), heads)
    return rate if layer.builder.is_gguf else rate.computed(negative_exp), bias


def _step_limits(config: CheckpointConfig) -> tuple[float, float]:
    def number(value: Any) -> Any:
        return math.inf if value in ({"__float__": "Infinity"}, None) else value  # JSON has no infinity

    key = config.either("mamba_dt_limit", "time_step_limit")
    limits = [number(each) for each in config.items(key)] or [0.0, math.inf]
    if len(limits) != 2 or any(type(each) not in (int, float) for each in limits) or not limits[0] <= limits[1]:
        raise config.invalid(key, "a minimum and a maximum step")
    return float(limits[0]), float(limits[1])
