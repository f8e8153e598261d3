"""Divides MLPs by their rows. So is each expert, which keeps the ranks equally busy whichever a token chooses."""

from dataclasses import replace

from shoal.models.experts import DenseAndExperts, Experts, FeedForward
from shoal.models.primitives import Mlp
from shoal.models.sharding.cutter import Cutter


def shard_feed_forward(cut: Cutter, part: FeedForward) -> FeedForward:
    match part:
        case Mlp():
            return _mlp(cut, part)
        case Experts():
            return _experts(cut, part)
        case DenseAndExperts():
            return replace(part, dense=_mlp(cut, part.dense), experts=_experts(cut, part.experts))


def _mlp(cut: Cutter, mlp: Mlp, *, gathers: bool = True) -> Mlp:
    if inner := cut.blocks(mlp.up.weight.rows):
        own = inner.runs(cut.rank)
        mlp = replace(mlp, up=cut.rows(mlp.up, own), gate=mlp.gate and cut.rows(mlp.gate, own))
    return replace(mlp, down=cut.split(mlp.down, inner, gathers=gathers))


def _experts(cut: Cutter, part: Experts) -> Experts:
    """Each rank has the whole router. A shared expert's result is gathered once the others' are added to it."""
    return replace(
        part,
        experts=tuple(_mlp(cut, expert) for expert in part.experts),
        shared=part.shared and _mlp(cut, part.shared, gathers=False),
        latent=part.latent and (cut.split(part.latent[0]), cut.split(part.latent[1])),
    )
