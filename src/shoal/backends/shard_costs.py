"""What a tensor split costs each rank in memory and work, and the links in traffic. No weight is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shoal.backends import select
from shoal.backends.common.sizing import CacheCost, Sizing
from shoal.backends.packing.formats import BLOCK, FORMATS, blocks_in, held_bytes
from shoal.models.parts import DenseAndExperts, Experts, FeedForward, Linear, Mamba2, Mlp, experts_of
from shoal.models.sharding import Shard, ShardedModel, SplitLinear, SplitNorm, shard_model
from shoal.models.spec import Layer, Model, tensors_in


@dataclass(frozen=True)
class RankCost:
    weights: int  # bytes
    cache: CacheCost
    active_bytes: int  # of the weights that one token is multiplied with, including the LM head
    active_parameters: int


@dataclass(frozen=True)
class ShardCosts:
    """A gather's bytes are those of all ranks' parts together, without their padding."""

    ranks: tuple[RankCost, ...]
    gathers: int  # in a step, including the gather of the logits
    gather_bytes: int  # for each token, not counting the logits
    logit_bytes: int  # for each row that a readout reads


def shard_refusal(model: Model, backend: str) -> str | None:
    """Why a back end can't run a model in a tensor split, or None if it can."""
    if not select.capabilities(backend).tensor_split:
        return f"the {backend} back end has no tensor split"
    return "the model is too narrow for a tensor split" if model.spec.width <= BLOCK else None


def shard_costs(model: Model, shares: Sequence[float], sizing: Sizing) -> ShardCosts:
    # A layer's experts all have the same shape, and a large model has thousands, so only one of each layer is sharded.
    counts = [len(experts.experts) if (experts := experts_of(layer.mlp)) else 0 for layer in model.layers]
    sample = replace(model, layers=tuple(replace(layer, mlp=_with_one_expert(layer.mlp)) for layer in model.layers))
    shards = [shard_model(sample, Shard(rank, tuple(shares))) for rank in range(len(shares))]
    sizes, head = list(_model_gathers(shards[0])), shards[0].head
    logits = list(_linear_gathers(head)) if isinstance(head, Linear) else []
    ranks = tuple(_rank_cost(shard, counts, sizing) for shard in shards)
    return ShardCosts(ranks, len(sizes) + len(logits), sum(sizes), sum(logits))


def _with_one_expert(part: FeedForward | None) -> FeedForward | None:
    if isinstance(part, DenseAndExperts):
        return replace(part, experts=replace(part.experts, experts=part.experts.experts[:1]))
    return replace(part, experts=part.experts[:1]) if isinstance(part, Experts) else part


def _rank_cost(model: ShardedModel, expert_counts: Sequence[int], sizing: Sizing) -> RankCost:
    layers = range(model.spec.layers)
    # How many tensors like each one the rank holds, and how many of those a token uses
    held = dict.fromkeys(model.tensors(layers), 1)
    active = dict.fromkeys([*(x for layer in model.layers for x in layer.active_tensors()), *model.last_tensors()], 1)
    for layer, count in zip(model.layers, expert_counts, strict=True):
        if experts := experts_of(layer.mlp):
            for tensor in tensors_in(experts.experts):
                held[tensor], active[tensor] = count, experts.routing.active
    return RankCost(
        weights=sum(count * held_bytes(tensor) for tensor, count in held.items()),
        cache=sizing.cost(model, layers),
        active_bytes=sum(count * held_bytes(tensor) for tensor, count in active.items()),
        active_parameters=sum(count * tensor.rows * tensor.columns for tensor, count in active.items()),
    )


def _model_gathers(model: ShardedModel) -> Iterator[int]:
    """The bytes of each gather before the LM head, for one token."""
    if model.tokens:
        yield 4 * model.spec.width
    if inputs := model.layer_embeddings:
        if model.tokens and inputs.table:
            yield 4 * inputs.table.columns
        yield from _linear_gathers(inputs.projection)
    for layer in model.layers:
        yield from _layer_gathers(layer)


def _layer_gathers(layer: Layer) -> Iterator[int]:
    if isinstance(layer.mixer, Mamba2) and isinstance(layer.mixer.norm, SplitNorm):
        yield 4 * layer.mixer.norm.inputs.width
    linears = [layer.mixer.output] if layer.mixer else []
    if isinstance(layer.mlp, Mlp | DenseAndExperts):
        linears.append(layer.mlp.down if isinstance(layer.mlp, Mlp) else layer.mlp.dense.down)
    if experts := experts_of(layer.mlp):
        yield from _linear_gathers(experts.experts[0].down, experts.routing.active)
        linears += experts.latent or ()
        if experts.shared:
            linears.append(experts.shared.down)
    for linear in linears:
        yield from _linear_gathers(linear)


def _linear_gathers(linear: Linear, input_rows: int = 1) -> Iterator[int]:
    if not isinstance(linear, SplitLinear):
        return
    if inputs := linear.inputs:
        quantised = blocks_in(inputs.width) * FORMATS[linear.weight.format].activation_format.block_bytes
        yield input_rows * (quantised if inputs.keeps_runs_of(BLOCK) else 4 * inputs.width)
    if linear.outputs:
        yield 4 * linear.outputs.width
