"""A model as data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor

T = TypeVar("T")

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


@dataclass(frozen=True)
class Rope:
    """NeoX-style RoPE. With n frequencies, dimension i of a head rotates with i + n, and those from 2n on don't."""

    frequencies: tuple[float, ...]  # radians a position
    scale: float = 1.0  # of the rotated dimensions

    def table(self, start: int, stop: int) -> Floats:
        return self.at(np.arange(start, stop))

    def at(self, positions: ArrayLike) -> Floats:
        """[positions, (cos, sin), n]. Angles are rounded to float32, as in training."""
        angles = np.outer(np.asarray(positions, np.float32), np.array(self.frequencies, np.float32))
        angles = angles.astype(np.float64)
        return np.asarray(self.scale * np.stack([np.cos(angles), np.sin(angles)], axis=1), np.float32)


@dataclass(frozen=True)
class Pooling:
    """How an encoder's rows become one embedding."""

    mode: Literal["mean", "cls", "max", "lasttoken"]
    normalised: bool
    lower_case: bool = False  # of the text, before it is tokenised


@dataclass(frozen=True)
class PictureSpec:
    """How a picture becomes square tiles of patches, and how many of the prompt's rows a tile fills."""

    token: int  # stands for one row
    # tiles: scale the longer side to `edge`, cut it up, and add the whole as a last tile. whole: only that last tile.
    # crop: scale the shorter side to `edge` and keep the middle. stretch: scale both sides to the tile's.
    style: Literal["tiles", "whole", "crop", "stretch"]
    edge: int
    tile: int  # pixels on a side
    patch: int
    resample: int  # Pillow's filter
    mean: tuple[float, ...]  # for each colour, on a scale of 0 to 1
    deviation: tuple[float, ...]
    class_rows: int = 0  # that the tower has before the patches
    dropped_rows: int = 0  # from the start of its result
    merge: int = 1  # the rows of merge x merge patches are joined into one

    @property
    def tile_rows(self) -> int:
        return ((self.tile // self.patch) ** 2 + self.class_rows - self.dropped_rows) // self.merge**2


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    embedding_scale: float = 1.0
    causal: bool = True  # if not, it is an encoder: a span is a whole sequence, and each row sees all of it
    post_norm: bool = False  # a layer's `after` norms apply to the sum with the residual, not to the branch
    pooling: Pooling | None = None
    pictures: PictureSpec | None = None


@dataclass(frozen=True)
class Norm:
    """RMS normalisation; with a bias, layer normalisation, which first takes the mean away."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    scale: float  # of the scores
    rope: Rope | None = None
    window: int | None = None  # positions that a token sees, its own included
    norms: tuple[Norm, Norm] | None = None  # on each head of the queries and of the keys, before RoPE


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or with no gate down(activation(up(x)))"""

    up: Linear
    down: Linear
    gate: Linear | None
    activation: Activation


@dataclass(frozen=True)
class Experts:
    """Each token takes the sum of its best experts, weighed by the softmax of the router's scores."""

    router: Linear
    experts: tuple[Mlp, ...]  # alike in all but their values; gated, and with no bias
    active: int
    normalised: bool  # the softmax is over the chosen ones alone


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm | None = None
    query: Linear
    key: Linear
    value: Linear
    attention: Attention
    output: Linear
    after_attention: Norm | None = None
    mlp_norm: Norm | None = None
    mlp: Mlp | Experts
    after_mlp: Norm | None = None

    def active_tensors(self) -> Iterator[Tensor]:
        """As many as one token uses."""
        mlp = self.mlp
        return tensors_in(
            replace(self, mlp=replace(mlp, experts=mlp.experts[: mlp.active])) if isinstance(mlp, Experts) else self
        )


@dataclass(frozen=True, kw_only=True)
class Model:
    """A spec and its tensors. A tied head's weight is the embedding itself."""

    spec: ModelSpec
    embedding: Tensor | Linear  # a row for each token, or a vision tower's projection of its patches
    positions: Tensor | None = None  # a row for each position, added to the embedding
    embedding_norm: Norm | None = None
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    head: Linear | Mlp | None = None  # gives logits, or a tower's rows for the prompt
    vision: "Model | None" = None

    def first_tensors(self) -> Iterator[Tensor]:
        return tensors_in((self.embedding, self.positions, self.embedding_norm))

    def last_tensors(self) -> Iterator[Tensor]:
        return tensors_in((self.final_norm, self.head))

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
        """Those that a token is multiplied with."""
        tensors = [*self.last_tensors(), *(tensor for layer in self.layers for tensor in layer.active_tensors())]
        return sum(tensor.rows * tensor.columns for tensor in tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Model":
        """The model with each tensor changed. Tied tensors stay tied."""
        return _mapped(self, cache(change))


def tensors_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple) or _has_tensors(part):
        for item in part if isinstance(part, tuple) else _fields(part).values():
            yield from tensors_in(item)


def _mapped(part: T, change: Callable[[Tensor], Any]) -> T:
    new: Any = part
    if isinstance(part, Tensor):
        new = change(part)
    elif isinstance(part, tuple):
        new = tuple(_mapped(item, change) for item in part)
    elif _has_tensors(part):
        new = type(part)(**{name: _mapped(item, change) for name, item in _fields(part).items()})
    return new  # type: ignore[no-any-return]


def _has_tensors(part: Any) -> bool:
    return is_dataclass(part) and not isinstance(part, Rope | ModelSpec)


def _fields(part: Any) -> dict[str, Any]:
    return {name: getattr(part, name) for name in part.__dataclass_fields__}
