"""A `Family`, and the `ModelBuilder` that it reads a language model with. docs/families.md says how to add one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.draft_heads import MTP_HEAD
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.rope import read_rope
from shoal.models.parts import DenseAndExperts, FeedForward, Linear, Mixer, Mlp, Norm, Rope
from shoal.models.spec import Bridge, DraftHead, Layer, Model, ModelSpec

Name = str | tuple[str, str]  # a tensor's or module's name; a pair is its name in safetensors and its name in GGUF

MIXER_NORM = "input_layernorm", "attn_norm"
POST_ATTENTION_NORM = "post_attention_layernorm", "post_attention_norm"
# Where transformers' LLaVA-style wrappers keep a vision tower and its projector.
VISION_PREFIXES = tuple(root + part for root in ("", "model.") for part in ("vision_tower.", "multi_modal_projector."))


@dataclass(frozen=True)
class Family:
    """How to build the language models of one architecture."""

    build: Callable[["ModelBuilder"], Model]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for settings that a config.json leaves out
    gguf: str | None = None  # its general.architecture, if it has one of its own
    # Translates a GGUF file's metadata to config.json's keys, so that `build` serves both formats.
    gguf_config: Callable[[CheckpointConfig, TensorLoader], Mapping[str, Any]] = plain_gguf_config
    wrappers: tuple[str, ...] = ()  # the model_type of multimodal checkpoints whose text model is of this family
    unused: tuple[str, ...] = ()  # prefixes of tensors that generating text doesn't need, such as a vision tower's
    # Translates settings that its config.json names in its own way to the keys that `ModelBuilder` reads.
    usual_keys: Callable[[CheckpointConfig], Mapping[str, Any]] = lambda config: {}
    gguf_aliases: tuple[str, ...] = ()  # further architectures that its GGUF files may have
    # Reads any multi-token prediction head of the model that `build` returned. Skipped tensors are available again.
    mtp: Callable[["ModelBuilder", Model], Model | None] = lambda builder, model: None


class ModelBuilder:
    """Reads a language model's settings and tensors, from safetensors or GGUF."""

    def __init__(
        self, architecture: str, config: CheckpointConfig, tensors: TensorLoader, ctx_size: int | None
    ) -> None:
        self.config, self.tensors, self.is_gguf = config, tensors, tensors.is_gguf
        self.width, self.vocabulary = config.count("hidden_size"), config.count("vocab_size")
        self.norm_offset = False  # a family sets this if its safetensors hold each norm's weight minus 1
        self.architecture, self._ctx_size = architecture, ctx_size
        self._context = config.count("max_position_embeddings")
        self._ropes: dict[tuple[str, int], Rope] = {}
        # A multimodal checkpoint keeps its language model under one of several prefixes.
        self.root = Scope(self, "" if self.is_gguf else tensors.prefix("embed_tokens.weight", "model."))

    def rope(self, size: int, layer_type: str = "full_attention") -> Rope:
        """The RoPE for heads of a size. Reading that of full attention also sets the model's context length."""
        if (layer_type, size) not in self._ropes:
            trained = self.config.count("max_position_embeddings")
            rope, context = read_rope(self.rope_config(layer_type), size, trained, self._ctx_size)
            self._ropes[layer_type, size] = rope
            if layer_type == "full_attention":
                self._context = context
        return self._ropes[layer_type, size]

    def rope_config(self, layer_type: str = "full_attention") -> CheckpointConfig:
        """transformers' rope parameters, gathered from the places where its versions keep them in config.json."""
        config, shared = self.config, ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        values, parameters = {key: config.get(key) for key in shared}, config.section("rope_parameters")
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            parameters = config.section("default_rope_parameters")  # Shoal's own key, in a family's defaults
        if layer_type == "sliding_attention" and (base := config.get("rope_local_base_freq")):
            return config.merged(values | {"rope_theta": base}, parameters.section(layer_type))
        own = parameters.section(layer_type) if parameters.get(layer_type) else parameters
        return config.merged(values, own, config.section("rope_scaling"))

    def layer_type(self, index: int, default: str, *others: str) -> str:
        """A layer's entry in layer_types, which must be one of those given, or the default if there is no such list."""
        types, allowed = self.config.items("layer_types"), dict.fromkeys([default, *others])
        if types and (len(types) != self.config.count("num_hidden_layers") or types[index] not in list(allowed)):
            raise self.config.invalid("layer_types", f"{' or '.join(sorted(allowed))} for each layer")
        return str(types[index]) if types else default

    def model(
        self,
        layer: Callable[["Scope"], Layer],
        *,
        embedding: Name = ("embed_tokens", "token_embd"),
        final_norm: Name | None = ("norm", "output_norm"),
        **spec: Any,
    ) -> Model:
        """Read the embedding, each layer with `layer`, the final norm and the head. `spec` sets `ModelSpec` fields."""
        table = self.root.weight(embedding, self.vocabulary, self.width)
        prefix = self.root.name(("layers", "blk"))
        layers = tuple(layer(Scope(self, f"{prefix}.{i}.", i)) for i in range(self.config.count("num_hidden_layers")))
        if self.config.get("tie_word_embeddings", False):
            head = Linear(table)
        else:
            name = "output" if self.is_gguf else self.tensors.prefix("lm_head.weight", "") + "lm_head"
            head = self.tensors.linear(name, self.vocabulary, self.width)
        heads = next((each.heads for each in layers if each.heads), None)
        shape: dict[str, Any] = {
            "layers": len(layers),
            "width": self.width,
            "mlp_width": _mlp_width(layers),
            "heads": heads.count if heads else 0,
            "kv_heads": heads.kv_count if heads else 0,
            "vocabulary": self.vocabulary,
            "context": self._context,
        }
        return Model(
            spec=ModelSpec(self.architecture, **(shape | spec)),
            embedding=table,
            layers=layers,
            final_norm=self.root.norm(final_norm) if final_norm else None,
            head=head,
        )


def _mlp_width(layers: tuple[Layer, ...]) -> int:
    """The inner width of the first dense MLP, or of an expert if the model has no dense MLP."""
    parts = [each.mlp.dense if isinstance(each.mlp, DenseAndExperts) else each.mlp for each in layers if each.mlp]
    mlps = [each for each in parts if isinstance(each, Mlp)]
    mlps += [each.experts[0] for each in parts if not isinstance(each, Mlp)]
    return mlps[0].up.weight.rows if mlps else 0


@dataclass(frozen=True)
class Scope:
    """The tensors whose names start with a prefix, such as one layer's."""

    builder: ModelBuilder
    prefix: str
    index: int = 0  # the layer's index

    @property
    def config(self) -> CheckpointConfig:
        return self.builder.config

    def name(self, name: Name) -> str:
        return self.prefix + self.choose(name)

    def choose(self, name: Name) -> str:
        """The name that this checkpoint's format uses."""
        if isinstance(name, str):
            return name
        return name[1] if self.builder.is_gguf else name[0]

    def has(self, name: Name) -> bool:
        """Whether a module's weight exists and has not been taken yet."""
        return f"{self.name(name)}.weight" in self.builder.tensors

    def shape(self, name: Name) -> tuple[int, ...] | None:
        """A tensor's shape, or None if it doesn't exist or has been taken."""
        return self.builder.tensors.shape(self.name(name))

    def outputs(self, name: Name) -> int:
        """The rows of a module's weight, or of each matrix in a stack, for a width that the config doesn't give."""
        shape = self.builder.tensors.shape(f"{self.name(name)}.weight") or ()
        return max(shape[-2], 1) if len(shape) > 1 else 1

    def squeezed(self, name: Name, *shape: int) -> Tensor:
        """A small tensor that may be stored with more or fewer axes of size 1."""
        stored = self.shape(name) or shape
        is_alike = [size for size in stored if size != 1] == [size for size in shape if size != 1]
        return _reshaped(self.tensor(name, *(stored if is_alike else shape)), shape)

    def tensor(self, name: Name, *shape: int) -> Tensor:
        return self.builder.tensors.take(self.name(name), *shape)

    def weight(self, name: Name, *shape: int) -> Tensor:
        return self.builder.tensors.take(f"{self.name(name)}.weight", *shape)

    def linear(self, name: Name, outputs: int, inputs: int | None = None) -> Linear:
        """A linear, with its bias if the checkpoint has one. `inputs` defaults to the model's width."""
        return self.builder.tensors.linear(self.name(name), outputs, inputs or self.builder.width)

    def fused(self, name: Name, *outputs: int, inputs: int | None = None) -> list[Linear]:
        """Several linears from one tensor that has the rows of each in turn."""
        whole = self.linear(name, sum(outputs), inputs)
        ends = accumulate(outputs)
        return [linear_rows(whole, range(end - count, end)) for end, count in zip(ends, outputs, strict=True)]

    def norm(self, name: Name, size: int | None = None, *, group: int | None = None, offset: bool = True) -> Norm:
        """An RMSNorm, of the model's width by default. `offset=False` exempts it from the builder's `norm_offset`."""
        size = size or self.builder.width
        stored: tuple[int, ...] = (size,)
        if group and self.builder.tensors.shape(f"{self.name(name)}.weight") == (size // group, group):
            stored = (size // group, group)  # as GGUF may store it
        weight = _reshaped(self.weight(name, *stored), (size,))
        if offset and self.builder.norm_offset and not self.builder.is_gguf:
            weight = weight.computed(plus_one)
        return Norm(weight, self.config.number("rms_norm_eps"), group=group)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.computed(np.ravel, shape=shape)


def linear_rows(linear: Linear, rows: Sequence[int]) -> Linear:
    """A linear with only these outputs, in this order."""
    bias = linear.bias and linear.bias.computed(partial(take_values, rows), shape=(len(rows),))
    if isinstance(rows, range):
        return Linear(linear.weight.row_slice(rows.start, len(rows), rows.step), bias)
    return Linear(linear.weight.take_rows(rows), bias)


def take_values(indices: Sequence[int], vector: Floats) -> Floats:
    return vector[list(indices)]


def plus_one(weight: Floats) -> Floats:
    return weight + 1


def pre_norm_layer(layer: Scope, mixer: Mixer, mlp: FeedForward) -> Layer:
    """A norm before each branch, as in Llama."""
    mlp_norm = layer.norm(("post_attention_layernorm", "ffn_norm"))
    return Layer(mixer_norm=layer.norm(MIXER_NORM), mixer=mixer, mlp_norm=mlp_norm, mlp=mlp)


def sandwich_layer(layer: Scope, mixer: Mixer, mlp: FeedForward) -> Layer:
    """A norm before and after each branch, as in Gemma."""
    return Layer(
        mixer_norm=layer.norm(MIXER_NORM),
        mixer=mixer,
        after_mixer=layer.norm(POST_ATTENTION_NORM),
        mlp_norm=layer.norm(("pre_feedforward_layernorm", "ffn_norm")),
        mlp=mlp,
        after_mlp=layer.norm(("post_feedforward_layernorm", "post_ffw_norm")),
    )


class MtpNames(NamedTuple):
    """The names of an MTP head's modules in safetensors. The defaults are DeepSeek's."""

    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"
    final_norm: str = "shared_head.norm"


_MTP_IN_GGUF = MtpNames("nextn.enorm", "nextn.hnorm", "nextn.eh_proj", "nextn.shared_head_norm")


def read_mtp(target: Model, scope: Scope, names: MtpNames, layers: Callable[[], Sequence[Layer]]) -> Model | None:
    """Read a multi-token prediction (MTP) head, as a small model that shares its target's embedding and LM head.

    Given the target's hidden state at one position and the token that follows, it predicts the token after that.
    Returns None if the checkpoint has no such head, and then doesn't call `layers`.
    """
    names, width = _MTP_IN_GGUF if scope.builder.is_gguf else names, target.spec.width
    if not scope.has(names.projection):
        return None
    own = tuple(layers())
    final_norm = scope.norm(names.final_norm) if scope.has(names.final_norm) else target.final_norm
    return Model(
        spec=replace(target.spec, layers=len(own)),
        embedding=target.embedding,
        draft_head=DraftHead(
            name=MTP_HEAD,
            state_width=width,
            from_target=Bridge(target.final_norm),
            from_itself=Bridge(final_norm),
            embedding_norm=scope.norm(names.embedding_norm),
            state_norm=scope.norm(names.hidden_norm),
            projection=scope.linear(names.projection, width, 2 * width),
        ),
        layers=own,
        final_norm=final_norm,
        head=target.head,
    )
