"""Builds a language model of any family, from safetensors or GGUF."""

import math
from functools import partial
from itertools import accumulate

from shoal.checkpoints.blocks import Floats
from shoal.models.families.family import Family
from shoal.models.metadata import Config, TensorLoader
from shoal.models.rope import read_rope
from shoal.models.spec import Attention, Experts, Layer, Linear, Mlp, Model, ModelSpec, Norm, Rope

# role: (name in safetensors, name in GGUF)
_NAMES = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "qkv": ("self_attn.qkv_proj", "attn_qkv"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "output": ("self_attn.o_proj", "attn_output"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "gate_up": ("mlp.gate_up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
_SANDWICH_NAMES = {
    "after_attention": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "after_mlp": ("post_feedforward_layernorm", "post_ffw_norm"),
}
# The module that holds a layer's experts in safetensors, and their gate, up and down.
_EXPERT_NAMES = {"mlp": ("gate_proj", "up_proj", "down_proj"), "block_sparse_moe": ("w1", "w3", "w2")}
_MOST_EXPERTS = 4096


def plus_one(weight: Floats) -> Floats:
    return weight + 1


def reorder_values(order: tuple[int, ...], bias: Floats) -> Floats:
    return bias.reshape(-1, len(order))[:, order]


class Decoder:
    def __init__(self, name: str, family: Family, config: Config, tensors: TensorLoader, ctx_size: int | None) -> None:
        self._family, self._config, self._tensors, self._is_gguf = family, config, tensors, tensors.is_gguf
        for key in ("quantization_config", "final_logit_softcapping", "attn_logit_softcapping", "clip_qkv"):
            config.require(key, None)
        config.require("rope_interleaved", False)
        config.require("use_bidirectional_attention", False)
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
        config.check_heads(heads, kv_heads, head_size)
        context = config.count("max_position_embeddings")
        self._ropes: dict[bool, Rope] = {}  # by whether a layer has a window
        self._ropes[True] = read_rope(self._rope_settings("sliding_attention"), head_size, context, ctx_size)[0]
        self._ropes[False], context = read_rope(self._rope_settings("full_attention"), head_size, context, ctx_size)
        self._spec = ModelSpec(
            architecture=name,
            layers=config.count("num_hidden_layers"),
            width=width,
            mlp_width=config.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=config.count("vocab_size"),
            context=context,
            embedding_scale=math.sqrt(width) if family.scaled_embedding else 1.0,
        )
        self._activation = config.activation("hidden_activation" if config.get("hidden_activation") else "hidden_act")
        self._names = _NAMES | _SANDWICH_NAMES if family.sandwich else _NAMES

    def build(self) -> Model:
        spec, tensors = self._spec, self._tensors
        if self._is_gguf:
            table, layers, norm, head = "token_embd", "blk", "output_norm", "output"
        else:  # a model with a vision tower keeps its language model under one of several prefixes
            root = tensors.prefix("embed_tokens.weight", "model.")
            table, layers, norm = f"{root}embed_tokens", f"{root}layers", f"{root}norm"
            head = tensors.prefix("lm_head.weight", "") + "lm_head"
        embedding = tensors.take(f"{table}.weight", spec.vocabulary, spec.width)
        tied = self._config.get("tie_word_embeddings", False)
        return Model(
            spec=spec,
            embedding=embedding,
            layers=tuple(self._layer(f"{layers}.{index}", index) for index in range(spec.layers)),
            final_norm=self._norm(norm, spec.width),
            head=Linear(embedding) if tied else tensors.linear(head, spec.vocabulary, spec.width),
        )

    def _rope_settings(self, layer_type: str) -> Config:
        config, shared = self._config, ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        values, parameters = {key: config.get(key) for key in shared}, config.section("rope_parameters")
        if layer_type == "sliding_attention" and config.get("rope_local_base_freq"):
            return config.merged(
                values | {"rope_theta": config.get("rope_local_base_freq")}, parameters.section(layer_type)
            )
        own = parameters.section(layer_type) if parameters.get(layer_type) else parameters
        return config.merged(values, own, config.section("rope_scaling"))

    def _norm(self, name: str, size: int) -> Norm:
        weight = self._tensors.take(f"{name}.weight", size)
        offset = self._family.norm_offset and not self._is_gguf
        return Norm(weight.computed(plus_one) if offset else weight, self._config.number("rms_norm_eps"))

    def _layer(self, prefix: str, index: int) -> Layer:
        spec, family, config = self._spec, self._family, self._config
        names = {role: f"{prefix}.{both[self._is_gguf]}" for role, both in self._names.items()}
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        query, key, value = self._linears(names, "qkv", {"query": queries, "key": keys, "value": keys})
        kinds = config.items("layer_types")
        if kinds and (len(kinds) != spec.layers or kinds[index] not in ("full_attention", "sliding_attention")):
            raise config.invalid("layer_types", "full_attention or sliding_attention for each layer")
        windowed = kinds[index] == "sliding_attention" if kinds else family.windowed(config, index)
        window = config.count("sliding_window") if windowed and config.get("sliding_window") else None
        rope = self._ropes[window is not None]
        if self._is_gguf and family.gguf_pairs:  # reordering the rows gives the NeoX order that `Rope` has
            rotary_size = 2 * len(rope.frequencies)
            order = (*range(0, rotary_size, 2), *range(1, rotary_size, 2), *range(rotary_size, spec.head_size))
            query, key = (self._reordered(linear, order) for linear in (query, key))
        norms = (self._norm(names[role], spec.head_size) for role in ("query_norm", "key_norm"))
        attention = Attention(
            scale=config.number("query_pre_attn_scalar", spec.head_size) ** -0.5,
            rope=rope if family.rotary(config, index) else None,
            window=window,
            norms=(next(norms), next(norms)) if family.head_norms else None,
        )
        roles = ("attention_norm", "mlp_norm", *(("after_attention", "after_mlp") if family.sandwich else ()))
        return Layer(
            query=query,
            key=key,
            value=value,
            attention=attention,
            output=self._tensors.linear(names["output"], spec.width, queries),
            mlp=self._experts(prefix) if family.sparse(config, index) else self._mlp(names),
            **{role: self._norm(names[role], spec.width) for role in roles},
        )

    def _reordered(self, linear: Linear, order: tuple[int, ...]) -> Linear:
        bias = linear.bias and linear.bias.computed(partial(reorder_values, order))
        return Linear(linear.weight.reordered(order), bias)

    def _linears(self, names: dict[str, str], fused: str, rows: dict[str, int]) -> list[Linear]:
        if not self._family.fused:
            return [self._tensors.linear(names[role], count, self._spec.width) for role, count in rows.items()]
        whole = self._tensors.take(f"{names[fused]}.weight", sum(rows.values()), self._spec.width)
        starts = accumulate(rows.values(), initial=0)
        return [Linear(whole.row_slice(start, count)) for start, count in zip(starts, rows.values(), strict=False)]

    def _mlp(self, names: dict[str, str]) -> Mlp:
        inner = self._spec.mlp_width
        gate, up = self._linears(names, "gate_up", {"gate": inner, "up": inner})
        return Mlp(up, self._tensors.linear(names["down"], self._spec.width, inner), gate, self._activation)

    def _experts(self, prefix: str) -> Experts:
        config, tensors, width = self._config, self._tensors, self._spec.width
        count = config.count("num_experts" if config.get("num_experts") else "num_local_experts")
        active, inner = config.count("num_experts_per_tok"), config.count("moe_intermediate_size", self._spec.mlp_width)
        if not active <= count <= _MOST_EXPERTS:
            raise config.invalid("num_experts_per_tok", f"at most the number of experts, itself up to {_MOST_EXPERTS},")
        shapes = (inner, width), (inner, width), (width, inner)
        if self._is_gguf:
            router = f"{prefix}.ffn_gate_inp"
            roles = zip(("gate", "up", "down"), shapes, strict=True)
            stacks = [tensors.take(f"{prefix}.ffn_{role}_exps.weight", count, *shape) for role, shape in roles]
            weights = [
                [stack.row_slice(each * stack.shape[1], stack.shape[1]) for each in range(count)] for stack in stacks
            ]
        else:
            module = "block_sparse_moe" if f"{prefix}.block_sparse_moe.gate.weight" in tensors else "mlp"
            router = f"{prefix}.{module}.gate"
            weights = [
                [tensors.take(f"{prefix}.{module}.experts.{each}.{name}.weight", *shape) for each in range(count)]
                for name, shape in zip(_EXPERT_NAMES[module], shapes, strict=True)
            ]
            if any(len({tensor.format for tensor in role}) > 1 for role in weights):
                raise config.invalid("dtype", "one type for all experts")
        mlps = [
            Mlp(Linear(up), Linear(down), Linear(gate), self._activation)
            for gate, up, down in zip(*weights, strict=True)
        ]
        scores = Linear(tensors.take(f"{router}.weight", count, width))
        return Experts(scores, tuple(mlps), active, bool(config.get("norm_topk_prob", True)))
