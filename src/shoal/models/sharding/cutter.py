"""Takes one rank's rows of tensors and linears."""

from dataclasses import replace
from functools import partial

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Convolution, Linear, Norm
from shoal.models.shares import Division, Shard, SplitLinear, SplitLowRank, SplitNorm, divide

Runs = tuple[range, ...]

_BLOCK = 32  # activations are quantised in blocks of so many columns, so each must be computed on one rank


class Cutter:
    def __init__(self, shard: Shard) -> None:
        self.rank, self.shares = shard.rank, shard.shares
        self._matrices: dict[tuple[Tensor, Runs], Tensor] = {}  # so that tied weights stay tied
        self._linears: dict[tuple[Linear, Runs], Linear] = {}
        self._divisions: dict[int, Division | None] = {}

    def blocks(self, width: int) -> Division | None:
        if width not in self._divisions:
            blocks = divide(-(-width // _BLOCK), self.shares)
            self._divisions[width] = blocks and Division((*blocks.times(_BLOCK).edges[:-1], width))
        return self._divisions[width]

    def matrix(self, tensor: Tensor, runs: Runs) -> Tensor:
        if (tensor, runs) not in self._matrices:
            self._matrices[tensor, runs] = tensor.take_runs(runs)
        return self._matrices[tensor, runs]

    def vector(self, tensor: Tensor, runs: Runs) -> Tensor:
        return tensor.computed(partial(_take_values, runs), shape=(sum(map(len, runs)),))

    def rows(self, linear: Linear, runs: Runs) -> Linear:
        """A linear whose results stay on this rank."""
        if (linear, runs) not in self._linears:
            self._linears[linear, runs] = replace(
                linear,
                weight=self.matrix(linear.weight, runs),
                bias=linear.bias and self.vector(linear.bias, runs),
                updates=tuple(
                    each and SplitLowRank(each.a, each.b.take_runs(runs), each.scale, each.b) for each in linear.updates
                ),
            )
        return self._linears[linear, runs]

    def split(self, linear: Linear, inputs: Division | None = None, *, gathers: bool = True) -> Linear:
        """A linear that is divided by its rows, if it has enough."""
        outputs = self.blocks(linear.weight.rows)
        (own,) = outputs.runs(self.rank) if outputs else (range(linear.weight.rows),)
        part = self.rows(linear, (own,)) if outputs else linear
        return SplitLinear(
            part.weight,
            part.bias,
            part.clips,
            part.updates,
            own=own,
            inputs=inputs,
            outputs=outputs if gathers else None,
        )

    def convolution(self, convolution: Convolution, runs: Runs) -> Convolution:
        bias = convolution.bias and self.vector(convolution.bias, runs)
        return replace(convolution, weight=self.matrix(convolution.weight, runs), bias=bias)

    def norm(self, norm: Norm, columns: Division) -> tuple[Norm, Division | None]:
        """The norm for divided columns, and how its result is divided."""
        if not (norm.group and columns.keeps_runs_of(norm.group)):
            return SplitNorm(norm.weight, norm.epsilon, norm.bias, norm.group, inputs=columns), None
        if norm.weight.columns == norm.group:
            return norm, columns
        return replace(norm, weight=self.vector(norm.weight, columns.runs(self.rank))), columns


def _take_values(runs: Runs, vector: Floats) -> Floats:
    return np.concatenate([vector.ravel()[run.start : run.stop] for run in runs])
