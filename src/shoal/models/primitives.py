"""The small parts that layers are made of."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.models import maths

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "sigmoid"]


@dataclass(frozen=True)
class Rope:
    """NeoX-style RoPE. With n frequencies, dimension i of a head rotates with i + n, and those from 2n on don't."""

    frequencies: tuple[float, ...]  # radians a position
    scale: float = 1.0  # of the rotated dimensions
    # (beta, period): at position p the scale grows by a factor of 1 + beta x ln(1 + p // period), as in Llama 4.
    growth: tuple[float, int] | None = None
    # In 2-D and multimodal RoPE, the coordinate that each frequency turns with: 0 is time, 1 is down, and 2 is across.
    axes: tuple[int, ...] | None = None

    def table(self, start: int, stop: int) -> Floats:
        return self.at(np.arange(start, stop))

    def at(self, positions: ArrayLike) -> Floats:
        """[positions, (cos, sin), n]. A position is one number, or three coordinates.

        Angles are rounded to float32, as in training.
        """
        coordinates = np.asarray(positions)
        coordinates = coordinates[:, None] if coordinates.ndim == 1 else coordinates[:, self.axes or (0,)]
        angles = (coordinates.astype(np.float32) * np.array(self.frequencies, np.float32)).astype(np.float64)
        table = self.scale * np.stack(maths.cos_and_sin(angles), axis=1)
        if self.growth:
            beta, period = self.growth
            periods, places = np.unique(coordinates // period, return_inverse=True)
            table *= 1 + beta * np.array([maths.log(1 + each) for each in periods])[places][:, None]
        return np.asarray(table, np.float32)


@dataclass(frozen=True)
class Norm:
    """RMS normalisation; with a bias, layer normalisation, which first takes the mean away."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    # Each run of so many columns is RMS-normalised apart. The weight covers one run, or all of them.
    group: int | None = None


@dataclass(frozen=True)
class Bounds:
    low: Tensor  # one value, as `high` has
    high: Tensor

    def read(self) -> tuple[float, float]:
        return self.low.dense().item(), self.high.dense().item()


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    clips: tuple[Bounds, Bounds] | None = None  # of its input and its output, in attention and a gated MLP
    updates: tuple[LowRank | None, ...] = ()  # none, or one for each of the model's adapters


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or with no gate down(activation(up(x)))"""

    up: Linear
    down: Linear
    gate: Linear | None
    activation: Activation
    # gpt-oss's SwiGLU: down(activation(min(gate(x), clamp)) * (clip(up(x), -clamp, clamp) + 1))
    clamp: float | None = None


@dataclass(frozen=True)
class Convolution:
    """Causal and depthwise: a column's output is a weighted sum of its own last few inputs, which start as zeros."""

    weight: Tensor  # [columns, taps], the oldest input's tap first
    bias: Tensor | None = None
    activation: Activation | None = None

    @property
    def state_size(self) -> int:
        """The values that a sequence carries from one step to the next."""
        return self.weight.rows * (self.weight.columns - 1)
