"""A model as frozen data: its readout, its spec, its layers and the tensors around them.

A *row* is one token's or one patch's hidden state. A *readout* says what the last layer's rows become: a token, an
embedding or a relevance score.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import (
    Activation,
    Attention,
    FeedForward,
    Heads,
    LatentAttention,
    Linear,
    Mixer,
    Mlp,
    NgramMemory,
    Norm,
    Rope,
    StreamMixer,
    experts_of,
    state_size,
)

_Part = TypeVar("_Part")

PoolingMode = Literal["mean", "cls", "max", "lasttoken"]

EMBEDDING_GEMMA_2 = "embedding_gemma2", "embedding_gemma2_text", "gemma-embedding2"  # its names as an architecture

# For a reranker whose template has an {instruction}. This is Qwen3-Reranker's default.
DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Sample:
    """The head gives logits, from which the next token is drawn."""


@dataclass(frozen=True, kw_only=True)
class PooledEmbedding:
    """A text's rows are pooled into one. That row is the embedding, after it has gone through any head."""

    mode: PoolingMode
    dimensions: int
    normalised: bool
    has_head: bool = False
    lower_case: bool = False  # lower-case the text before it is tokenised
    prompts: tuple[tuple[str, str], ...] = ()  # (name, text that goes before an input)
    default_prompt: str = ""  # the text for a request that names none


@dataclass(frozen=True, kw_only=True)
class Classify:
    """A reranker's readout: the pooled row of a query and a document goes through the head.

    The score is sigmoid(logits[relevant] - logits[irrelevant]), or sigmoid(logits[relevant]) with one label.
    """

    mode: PoolingMode
    relevant: int = 0  # an index into the head's outputs
    irrelevant: int | None = None
    # The table of positions has `context` rows for the first text's token type, and then as many for the second's.
    has_token_types: bool = False
    # A decoder's prompt, with {query}, {document} and perhaps {instruction}. An encoder's tokenizer frames the pair.
    template: str | None = None
    generates: bool = False  # the head is a language model's own, so it can write text too


@dataclass(frozen=True)
class Dense:
    linear: Linear
    tanh: bool = False
    activation: Activation | None = None
    norm: Norm | None = None  # after that


@dataclass(frozen=True)
class DenseHead:
    """The layers after pooling. A decoder may have none, since its final norm is part of its head."""

    layers: tuple[Dense, ...] = ()


@dataclass(frozen=True)
class PictureSpec:
    """How a picture is cut into square tiles of patches, and how many of the prompt's tokens a tile fills."""

    token: int  # the placeholder that the prompt has for each of a picture's rows
    # A fixed-size vision tower reads one tile at a time:
    # - tiles: scale the longer side to `edge`, cut the picture up, and add the whole of it as a last tile.
    # - whole: only that last tile.
    # - crop: scale the shorter side to `edge`, and keep the middle.
    # - stretch: scale both sides to the tile's.
    # Any other reads a grid of tiles at once, each of which gives one row. The aspect ratio is roughly kept:
    # - round: scale to the nearest grid, within `min_rows` and `max_rows`.
    # - fill: scale to the largest grid within `max_rows`.
    # - fit: scale the longer side down to at most `edge`, and then to the next larger grid.
    # - closest: scale down to within `max_rows`, and then to the neighbouring grid with the closest aspect ratio.
    style: Literal["tiles", "whole", "crop", "stretch", "round", "fill", "fit", "closest"]
    edge: int
    tile: int  # pixels on a side
    patch: int
    resample: int  # Pillow's filter
    mean: tuple[float, ...]  # for each colour, on a scale of 0 to 1
    deviation: tuple[float, ...]
    class_rows: int = 0  # class tokens that the vision tower puts before the patches
    dropped_rows: int = 0  # rows dropped from the start of the vision tower's output
    merge: int = 1  # the rows of merge x merge patches become one
    # concatenate: one patch's row after another. interleave: one column after another. mean: their average.
    merging: Literal["concatenate", "interleave", "mean"] = "concatenate"
    min_rows: float = 1  # this and `max_rows` bound the tiles in a grid
    max_rows: int = 0
    low_detail_rows: int = 0  # replaces `max_rows` for a picture in low detail
    marker: str | None = None  # what the chat template writes for a picture, if that is not `token`
    opening: str = ""  # text before a picture's tokens
    line_break: str = ""  # text between the lines of a grid
    closing: str = ""
    lookup_token: int | None = None  # takes the place of `token` in a table of per-layer inputs
    grid_positions: bool = False  # multimodal RoPE: a token's position is its place in the grid

    @property
    def is_grid(self) -> bool:
        return self.style in ("round", "fill", "fit", "closest")

    @property
    def tile_rows(self) -> int:
        return ((self.tile // self.patch) ** 2 + self.class_rows - self.dropped_rows) // self.merge**2

    @property
    def max_run(self) -> int:
        """The most rows that one pass through the vision tower gives."""
        return self.max_rows if self.is_grid else self.tile_rows


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    layers: int
    width: int
    mlp_width: int  # this and the head counts only describe the model; each layer has its own
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    streams: int = 1  # residual streams, which each start as the embedding
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each branch before it is added to the residual stream
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    causal: bool = True  # the mask. If False, a row sees later ones too, so a sequence is neither chunked nor cached
    outputs_every_row: bool = False  # the last stage returns all rows, normed, and not only those that are read
    has_fixed_context: bool = False  # it has no positions beyond `context`
    post_norm: bool = False  # a layer's `after` norms apply to the sum with the residual, not to the branch
    readout: Sample | PooledEmbedding | Classify = field(default_factory=Sample)
    pictures: PictureSpec | None = None
    unsplit_tokens: int = 0  # the most tokens in a picture, if they see each other and so must share a step
    deep_layers: int = 0  # after each of the first so many layers, a picture's tokens gain a further part of its rows
    vision_refusal: str | None = None  # why the model takes no pictures, though it came with a vision tower

    @property
    def row_width(self) -> int:
        return self.width * self.streams

    @property
    def max_context(self) -> int | None:
        """The longest sequence that it can run at all, or None if there is no such limit."""
        return self.context if self.has_fixed_context else None

    def as_encoder(self) -> "ModelSpec":
        return replace(self, causal=False, outputs_every_row=True, has_fixed_context=True)

    @property
    def generates(self) -> bool:
        return isinstance(self.readout, Sample) or (isinstance(self.readout, Classify) and self.readout.generates)


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings:
    """Gemma 4's input for each layer: a row of a second table, mixed with a projection of the token's embedding."""

    table: Tensor | None  # [vocabulary, layers x size]. Without one, the projection is the whole input.
    projection: Linear
    norm: Norm  # of each layer's part of the projection
    size: int


@dataclass(frozen=True, kw_only=True)
class LayerInput:
    """A third branch, after the MLP: norm(output(activation(gate(x)) * the layer's part of `LayerEmbeddings`))"""

    gate: Linear
    activation: Activation
    output: Linear
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Branches that each add to the residual stream, with any norm before and after them."""

    mixer_norm: Norm | None = None
    mixer: Mixer | None = None
    after_mixer: Norm | None = None
    mlp_norm: Norm | None = None
    mlp: FeedForward | None = None
    after_mlp: Norm | None = None
    input: LayerInput | None = None
    output_scale: Tensor | None = None  # one value, for the whole residual stream
    stream_mixers: tuple[StreamMixer, StreamMixer] | None = None  # before the mixer and the MLP, in place of the norms
    memory: NgramMemory | None = None  # before everything else

    @property
    def state_size(self) -> int:
        """The number of 4-byte values in a sequence's recurrent state."""
        memory = self.memory.convolution.state_size + self.memory.ngrams.history if self.memory else 0
        return state_size(self.mixer) + memory

    @property
    def heads(self) -> Heads | None:
        return self.mixer.heads if isinstance(self.mixer, Attention | LatentAttention) else None

    def active_tensors(self) -> Iterator[Tensor]:
        """The tensors that one token uses. The first few experts stand in for those that it would choose."""
        experts = experts_of(self.mlp)
        idle = set(tensors_in(experts.experts[experts.routing.active :])) if experts else set()
        idle |= {self.memory.ngrams.table} if self.memory else set()
        return (tensor for tensor in dict.fromkeys(tensors_in(self)) if tensor not in idle)


@dataclass(frozen=True)
class ResizedPositions:
    """Embeddings for a square grid of patches, which are resized bilinearly to a picture's grid."""

    table: Tensor  # [side x side, width]
    # If set, the grid's cells are matched, not its corners, with zeros outside it. It is resized to the picture's grid
    # turned on its side, and then read line by line as if it were not. Muse Glimmer was trained so.
    is_transposed: bool = False


@dataclass(frozen=True)
class Windows:
    """In some layers of a vision tower, a patch attends only within its own square of the grid."""

    side: int  # patches
    layers: tuple[int, ...]


@dataclass(frozen=True)
class SideHead:
    """Makes a further part of a picture's rows from an inner layer of its tower, as `ModelSpec.deep_layers` needs."""

    layer: int
    norm: Norm  # of the merged rows
    mlp: Mlp


@dataclass(frozen=True)
class AxisPositions:
    """A patch's embedding is the sum of one for its column and one for its line."""

    across: Tensor
    down: Tensor


@dataclass(frozen=True, kw_only=True)
class Merger:
    """What a vision tower does to its merged rows before its head, in this order."""

    standardisation: tuple[Tensor, Tensor] | None = None  # (x - first) * second, in float32 on the host
    norm: Norm | None = None
    linear: Linear | None = None
    activation: Activation | None = None


@dataclass(frozen=True)
class Bridge:
    """Makes the state that a draft head reads from a row that a stage returned: linear(norm(row)), each if set."""

    norm: Norm | None = None
    linear: Linear | None = None


@dataclass(frozen=True)
class TokenSubset:
    """The tokens that a draft head scores, if it has a smaller vocabulary than its target."""

    ids: Tensor  # an int64 for each of the head's logits
    is_relative: bool  # if so, the token is that number plus the logit's index


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """What makes a model another's draft head. It reads each token with a *state* for the position before it.

    The two are joined as concatenate(norm(the token's embedding), norm(the state)). A `projection` of that starts the
    residual stream, or each of several from its own part of the state. Without one, as in EAGLE-3, it is the first
    mixer's input, and the state starts the stream.
    """

    name: str  # of its kind, for messages
    state_width: int
    from_target: Bridge  # for a token that follows one which the target has computed
    from_itself: Bridge  # for a token that follows a draft
    embedding_norm: Norm | None = None
    state_norm: Norm | None = None
    projection: Linear | None = None
    normed_residual: bool = False  # without a projection, the stream starts from the state after its norm
    target_taps: tuple[int, ...] = ()  # the `Model.taps` that it reads. With none, it reads the last layer's rows.
    reads_target_kv: bool = False  # it stores no KV, and each `Heads.kv_layer` is a layer of the target
    subset: TokenSubset | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    """A spec and its tensors. A tied head's weight is the embedding itself."""

    spec: ModelSpec
    embedding: Tensor | Linear  # a row for each token, or a vision tower's projection of its patches
    positions: Tensor | None = None  # a row for each position, added to the embedding
    # A vision tower with these is given each patch's position embedding after its pixels.
    patch_positions: ResizedPositions | AxisPositions | None = None
    windows: Windows | None = None
    side_heads: tuple[SideHead, ...] = ()  # by rising layer
    embedding_norm: Norm | None = None
    layer_embeddings: LayerEmbeddings | None = None
    draft_head: DraftHead | None = None  # set if this model drafts from another's hidden states
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    final_mixer: StreamMixer | None = None  # in place of that norm
    merger: Merger | None = None
    head: Linear | Mlp | DenseHead | None = None  # gives logits, an embedding, or a vision tower's rows
    vision: "Model | None" = None
    mtp: "Model | None" = None  # its multi-token prediction head, if that was asked for
    adapters: tuple[str, ...] = ()  # names, in the order of a linear's `updates`
    # For each adapter, what it adds to the embedding: a product, or a whole table. Spans bring that to the stages.
    embedding_updates: tuple[LowRank | Tensor | None, ...] = ()
    # The layers whose inputs a draft head reads, rising. They follow the last layer's output in each row of the result.
    # An index one past the last layer means that output itself.
    taps: tuple[int, ...] = ()

    @property
    def layer_table(self) -> Tensor | None:
        """The table of per-layer inputs, which can be half of a model."""
        return self.layer_embeddings.table if self.layer_embeddings else None

    def first_tensors(self) -> Iterator[Tensor]:
        return tensors_in((self.embedding, self.positions, self.embedding_norm, self.layer_embeddings, self.draft_head))

    def last_tensors(self) -> Iterator[Tensor]:
        return tensors_in((self.final_norm, self.final_mixer, self.merger, self.head))

    def tensors(self, layers: range | None = None) -> Iterator[Tensor]:
        """Each tensor once: all of them, or those that the stage for a range of layers needs."""
        if layers is None:
            return iter(dict.fromkeys(tensors_in(self)))
        first = self.first_tensors() if layers.start == 0 else ()
        last = self.last_tensors() if layers.stop == self.spec.layers else ()
        return iter(dict.fromkeys([*first, *tensors_in(self.layers[layers.start : layers.stop]), *last]))

    @cached_property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors())

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.rows * tensor.columns for tensor in self.tensors())

    @cached_property
    def active_parameters(self) -> int:
        """The parameters that one token is multiplied with."""
        tensors = [*self.last_tensors(), *(tensor for layer in self.layers for tensor in layer.active_tensors())]
        return sum(tensor.rows * tensor.columns for tensor in tensors)

    def can_split_before(self, layer: int) -> bool:
        """Whether a stage may start at a layer. Those that share a KV cache or read pictures must be in one."""
        if 0 < layer < self.spec.deep_layers:
            return False
        sources = (each.heads.kv_layer for each in self.layers[layer:] if each.heads)
        return all(source is None or source >= layer for source in sources)

    def ending_with(self, layer: int) -> "Model":
        """What a stage for one layer of a vision tower is opened from. Any side head of that layer is its head."""
        if not (side := next((each for each in self.side_heads if each.layer == layer), None)):
            return self
        spec, layers = replace(self.spec, layers=layer + 1), self.layers[: layer + 1]
        return replace(self, spec=spec, layers=layers, final_norm=None, merger=Merger(norm=side.norm), head=side.mlp)

    def text_only(self, reason: str) -> "Model":
        """The model without its vision tower. A request with a picture is told the `reason`."""
        spec = replace(self.spec, pictures=None, unsplit_tokens=0, deep_layers=0, vision_refusal=reason)
        return replace(self, spec=spec, vision=None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Model":
        """The model with each tensor changed. Tied tensors stay tied."""
        changed: Model = _mapped(self, cache(change))
        return changed


def tensors_in(part: Any) -> Iterator[Tensor]:
    """Every tensor in a part of a model, or in a tuple of parts. A tied tensor comes once for each use."""
    return parts_in(part, Tensor)  # type: ignore[type-abstract]


def parts_in(part: Any, kind: type[_Part]) -> Iterator[_Part]:
    pending = [part]
    while pending:
        part = pending.pop()
        if part is None:  # the commonest value, and isinstance is slow on an abstract class
            continue
        if isinstance(part, tuple):
            pending += reversed(part)
        elif _is_a(part.__class__, kind):
            yield part
        elif names := _child_fields(part.__class__):
            pending += [getattr(part, name) for name in reversed(names)]


_is_a: Callable[[type, type], bool] = cache(issubclass)


def _mapped(part: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(part, tuple):
        return tuple(_mapped(item, change) for item in part)
    if names := _child_fields(part.__class__):
        return type(part)(**{name: _mapped(getattr(part, name), change) for name in names})
    return change(part) if isinstance(part, Tensor) else part


@cache  # a large mixture of experts has hundreds of thousands of values to walk
def _child_fields(kind: type) -> tuple[str, ...]:
    """The names of a part's fields, or none for a type that holds no tensors or is one."""
    if not is_dataclass(kind) or issubclass(kind, Tensor | Rope | ModelSpec):
        return ()
    return tuple(each.name for each in fields(kind))
