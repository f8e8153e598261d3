"""Tensor parallelism: cuts a model into one shard for each rank.

Only a linear's outputs are divided, never a sum, so the logits keep their bits. A shard is a `Model` with some `Split`
parts in place of whole ones, and those tell the back end where to all-gather.
"""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import (
    Attention,
    Convolution,
    DenseAndExperts,
    Experts,
    FeedForward,
    GatedDelta,
    Heads,
    LatentAttention,
    Linear,
    Mamba2,
    Mixer,
    Mlp,
    Norm,
    ShortConv,
)
from shoal.models.spec import Layer, Model

Runs = tuple[range, ...]  # ranges of rows or columns, concatenated

_BLOCK = 32  # activations are quantised in blocks of this many columns, so each block must be computed on one rank


@dataclass(frozen=True)
class Division:
    """How columns are divided among ranks. They form `repeats` equal parts, each cut at the same `edges`."""

    edges: tuple[int, ...]  # rising from 0, with one more than there are ranks
    repeats: int = 1

    @property
    def ranks(self) -> range:
        return range(len(self.edges) - 1)

    @property
    def width(self) -> int:
        return self.edges[-1] * self.repeats

    def runs(self, rank: int) -> Runs:
        """The columns that a rank has."""
        starts = range(0, self.width, self.edges[-1])
        return tuple(range(start + self.edges[rank], start + self.edges[rank + 1]) for start in starts)

    def size(self, rank: int) -> int:
        return (self.edges[rank + 1] - self.edges[rank]) * self.repeats

    def times(self, size: int) -> "Division":
        """Turn a division of heads into a division of their columns, for heads of this size."""
        return Division(tuple(edge * size for edge in self.edges), self.repeats)

    def keeps_runs_of(self, size: int) -> bool:
        """Whether each aligned group of `size` columns lies on one rank."""
        return all(edge % size == 0 for edge in (self.edges if self.repeats > 1 else self.edges[:-1]))


@dataclass(frozen=True)
class Shard:
    """One rank of a tensor split."""

    rank: int
    shares: tuple[float, ...]  # the relative share of the work that each rank takes

    def __post_init__(self) -> None:
        if not (0 <= self.rank < len(self.shares) and all(0 < share < float("inf") for share in self.shares)):
            raise ValueError(f"rank {self.rank} needs a positive share for itself and each other, not {self.shares}")


def divide(count: int, shares: tuple[float, ...]) -> Division | None:
    """Divide `count` items by the ranks' shares, at least one each. None if there are too few items, or one rank."""
    if not 1 < len(shares) <= count:
        return None
    sizes = [max(1, int(count * share / sum(shares))) for share in shares]
    ranks = range(len(shares))
    # The rank that would finish last sets the pace.
    while sum(sizes) > count:
        sizes[max((rank for rank in ranks if sizes[rank] > 1), key=lambda rank: sizes[rank] / shares[rank])] -= 1
    while sum(sizes) < count:
        sizes[min(ranks, key=lambda rank: (sizes[rank] + 1) / shares[rank])] += 1
    return Division((0, *accumulate(sizes)))


@dataclass(frozen=True, kw_only=True)
class SplitLinear(Linear):
    """One rank's rows of a linear. Its residual may have all of the linear's outputs, or just this rank's."""

    own: range
    inputs: Division | None  # if set, the input has only this rank's columns, and is gathered first
    outputs: Division | None  # if set, the output is gathered


@dataclass(frozen=True, kw_only=True)
class SplitNorm(Norm):
    """A norm whose input has only this rank's columns, and is gathered first."""

    inputs: Division


@dataclass(frozen=True)
class SplitLowRank(LowRank):
    """A LoRA update with only this rank's rows of B."""

    whole_b: Tensor  # its largest value decides how those rows are rounded


@dataclass(frozen=True, kw_only=True)
class ShardedModel(Model):
    """What one rank holds and computes. Its spec is the whole model's."""

    shard: Shard
    tokens: Division | None  # how the rows of the embedding tables are divided


def shard_model(model: Model, shard: Shard) -> ShardedModel:
    """One rank's part of a model. No weights are read. Any vision tower or MTP head stays whole."""
    cut = _Cutter(shard)
    tokens = cut.blocks(model.spec.vocabulary)

    def table(tensor: Tensor) -> Tensor:
        return cut.matrix(tensor, tokens.runs(shard.rank)) if tokens else tensor

    def own_layer(layer: Layer) -> Layer:
        mixer, mlp = layer.mixer and _mixer(cut, layer.mixer), layer.mlp and _feed_forward(cut, layer.mlp)
        return replace(layer, mixer=mixer, mlp=mlp)

    inputs = model.layer_embeddings
    own = replace(
        model,
        embedding=table(model.embedding) if isinstance(model.embedding, Tensor) else model.embedding,
        layer_embeddings=inputs
        and replace(inputs, table=inputs.table and table(inputs.table), projection=cut.split(inputs.projection)),
        layers=tuple(map(own_layer, model.layers)),
        head=cut.split(model.head) if isinstance(model.head, Linear) else model.head,
    )
    return ShardedModel(**{each.name: getattr(own, each.name) for each in fields(Model)}, shard=shard, tokens=tokens)


class _Cutter:
    """Takes one rank's rows of tensors and linears."""

    def __init__(self, shard: Shard) -> None:
        self.rank, self.shares = shard.rank, shard.shares
        self._matrices: dict[tuple[Tensor, Runs], Tensor] = {}  # so that tied weights stay tied
        self._linears: dict[tuple[Linear, Runs], Linear] = {}
        self._divisions: dict[int, Division | None] = {}

    def blocks(self, width: int) -> Division | None:
        """Divide `width` columns in whole blocks. None if there are fewer blocks than ranks."""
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
        """These rows of a linear, whose output is not gathered."""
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
        """A linear that gathers its `inputs`, computes this rank's rows if it has enough, and gathers its output."""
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
        """The norm for divided columns, and how its output is divided. That is None if the norm has to gather."""
        if not (norm.group and columns.keeps_runs_of(norm.group)):
            return SplitNorm(norm.weight, norm.epsilon, norm.bias, norm.group, inputs=columns), None
        if norm.weight.columns == norm.group:
            return norm, columns
        return replace(norm, weight=self.vector(norm.weight, columns.runs(self.rank))), columns


def _take_values(runs: Runs, vector: Floats) -> Floats:
    return np.concatenate([vector.ravel()[run.start : run.stop] for run in runs])


def _feed_forward(cut: _Cutter, part: FeedForward) -> FeedForward:
    match part:
        case Mlp():
            return _mlp(cut, part)
        case Experts():
            return _experts(cut, part)
        case DenseAndExperts():
            return replace(part, dense=_mlp(cut, part.dense), experts=_experts(cut, part.experts))


def _mlp(cut: _Cutter, mlp: Mlp, *, gathers: bool = True) -> Mlp:
    if inner := cut.blocks(mlp.up.weight.rows):
        own = inner.runs(cut.rank)
        mlp = replace(mlp, up=cut.rows(mlp.up, own), gate=mlp.gate and cut.rows(mlp.gate, own))
    return replace(mlp, down=cut.split(mlp.down, inner, gathers=gathers))


def _experts(cut: _Cutter, part: Experts) -> Experts:
    """Divides each expert by its rows, which keeps the ranks equally busy whichever experts a token chooses.

    Each rank has the whole router. A shared expert's output is gathered only after the routed ones are added to it.
    """
    return replace(
        part,
        experts=tuple(_mlp(cut, expert) for expert in part.experts),
        shared=part.shared and _mlp(cut, part.shared, gathers=False),
        latent=part.latent and (cut.split(part.latent[0]), cut.split(part.latent[1])),
    )


def _mixer(cut: _Cutter, mixer: Mixer) -> Mixer:
    """Divides a mixer by its heads, each with its KV or recurrent state. One with too few heads is computed whole."""
    own: Mixer | None
    match mixer:
        case Attention():
            own = _attention(cut, mixer)
        case LatentAttention():
            own = _latent_attention(cut, mixer)
        case ShortConv():
            own = _short_conv(cut, mixer)
        case GatedDelta():
            own = _gated_delta(cut, mixer)
        case Mamba2():
            own = _mamba2(cut, mixer)
    return own or replace(mixer, output=cut.split(mixer.output))


def _grouped_heads(cut: _Cutter, count: int, groups: int) -> tuple[Division, range] | None:
    """Divides heads that share keys in `groups`, as in GQA. Also returns this rank's groups.

    A rank has whole groups, or with more ranks than groups, some heads of one group.
    """
    size = count // groups
    if whole := divide(groups, cut.shares):
        return whole.times(size), whole.runs(cut.rank)[0]
    if len(cut.shares) == 1:
        return None
    teams, edges = divide(len(cut.shares), (1,) * groups) or Division((0, len(cut.shares))), [0]
    for first, stop in pairwise(teams.edges):
        heads = divide(size, cut.shares[first:stop]) if stop - first > 1 else Division((0, size))
        if not heads:
            return None
        edges += [edges[-1] + edge for edge in heads.edges[1:]]
    group = edges[cut.rank] // size
    return Division(tuple(edges)), range(group, group + 1)


def _columns(heads: range, size: int, offset: int = 0) -> Runs:
    return (range(offset + heads.start * size, offset + heads.stop * size),)


def _heads(cut: _Cutter, heads: Heads, division: Division, kv_count: int) -> Heads:
    own = division.runs(cut.rank)
    return replace(
        heads,
        count=division.size(cut.rank),
        kv_count=kv_count,
        sinks=heads.sinks and cut.vector(heads.sinks, own),
        position_bias=heads.position_bias and cut.matrix(heads.position_bias, own),
    )


def _attention(cut: _Cutter, mixer: Attention) -> Attention | None:
    if mixer.joint_norms or not (divided := _grouped_heads(cut, mixer.heads.count, mixer.heads.kv_count)):
        return None
    heads, kv_heads = divided
    columns, keys = heads.times(mixer.heads.size), _columns(kv_heads, mixer.heads.size)
    return replace(
        mixer,
        heads=_heads(cut, mixer.heads, heads, len(kv_heads)),
        query=cut.rows(mixer.query, columns.runs(cut.rank)),
        key=mixer.key and cut.rows(mixer.key, keys),
        value=mixer.value and cut.rows(mixer.value, keys),
        gate=mixer.gate and cut.rows(mixer.gate, heads.times(mixer.gate.weight.rows // heads.width).runs(cut.rank)),
        output=cut.split(mixer.output, columns),
    )


def _latent_attention(cut: _Cutter, mixer: LatentAttention) -> LatentAttention | None:
    """All heads read the one latent, so each rank computes and stores it."""
    if not (heads := divide(mixer.heads.count, cut.shares)):
        return None

    def own(rows: int) -> Runs:
        return heads.times(rows // heads.width).runs(cut.rank)

    return replace(
        mixer,
        heads=_heads(cut, mixer.heads, heads, 1),
        query=cut.rows(mixer.query, own(mixer.query.weight.rows)),
        query_rope=cut.rows(mixer.query_rope, own(mixer.query_rope.weight.rows)),
        key_up=cut.matrix(mixer.key_up, own(mixer.key_up.rows)),
        value_up=cut.matrix(mixer.value_up, own(mixer.value_up.rows)),
        output=cut.split(mixer.output, heads.times(mixer.value_up.rows // heads.width)),
    )


def _short_conv(cut: _Cutter, mixer: ShortConv) -> ShortConv | None:
    if not (columns := cut.blocks(mixer.input.weight.rows)):
        return None
    own = columns.runs(cut.rank)
    return ShortConv(
        input=cut.rows(mixer.input, own),
        input_gate=cut.rows(mixer.input_gate, own),
        output_gate=cut.rows(mixer.output_gate, own),
        convolution=cut.convolution(mixer.convolution, own),
        output=cut.split(mixer.output, columns),
    )


def _gated_delta(cut: _Cutter, mixer: GatedDelta) -> GatedDelta | None:
    scan = mixer.scan
    if scan.tiled:  # a key head's value heads lie in each of several runs
        tile = divide(scan.key_heads, cut.shares)
        divided = tile and (Division(tile.edges, scan.value_heads // scan.key_heads), tile.runs(cut.rank)[0])
    else:
        divided = _grouped_heads(cut, scan.value_heads, scan.key_heads)
    if not divided:
        return None
    (heads, key_heads), keys = divided, scan.key_heads * scan.key_size
    own, values = heads.runs(cut.rank), heads.times(scan.value_size)
    qkv = _columns(key_heads, scan.key_size) + _columns(key_heads, scan.key_size, keys)
    qkv += tuple(columns for run in own for columns in _columns(run, scan.value_size, 2 * keys))
    norm, normed = cut.norm(mixer.norm, values)
    assert normed, "each head has its own norm, which needs no gather"
    return replace(
        mixer,
        qkv=cut.rows(mixer.qkv, qkv),
        gate=cut.rows(mixer.gate, values.runs(cut.rank)),
        beta=cut.rows(mixer.beta, own),
        step=cut.rows(mixer.step, own),
        convolution=cut.convolution(mixer.convolution, qkv),
        scan=replace(
            scan,
            key_heads=len(key_heads),
            value_heads=heads.size(cut.rank),
            decay_rate=cut.vector(scan.decay_rate, own),
            step_bias=cut.vector(scan.step_bias, own),
        ),
        norm=norm,
        output=cut.split(mixer.output, values),
    )


def _mamba2(cut: _Cutter, mixer: Mamba2) -> Mamba2 | None:
    scan = mixer.scan
    if not (divided := _grouped_heads(cut, scan.heads, scan.groups)):
        return None
    heads, groups = divided
    own, columns = heads.runs(cut.rank), heads.times(scan.head_size)
    xbc = columns.runs(cut.rank)
    for offset in (columns.width, columns.width + scan.groups * scan.state_width):
        xbc += _columns(groups, scan.state_width, offset)
    norm, normed = cut.norm(mixer.norm, columns)
    return Mamba2(
        xbc=cut.rows(mixer.xbc, xbc),
        gate=cut.rows(mixer.gate, columns.runs(cut.rank)),
        step=cut.rows(mixer.step, own),
        convolution=cut.convolution(mixer.convolution, xbc),
        scan=replace(
            scan,
            heads=heads.size(cut.rank),
            groups=len(groups),
            decay_rate=cut.vector(scan.decay_rate, own),
            step_bias=cut.vector(scan.step_bias, own),
            skip=cut.vector(scan.skip, own),
        ),
        norm=norm,
        output=cut.split(mixer.output, normed),
    )
