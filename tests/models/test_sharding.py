"""How published models are divided. No weight is read."""

import random

import pytest

from shoal.backends.common.sizing import Sizing
from shoal.backends.shard_costs import shard_costs
from shoal.models.sharding import Shard, divide
from tests.models.support import load_published
from tests.support.tiny_models.recorded import PUBLISHED

SIZING = Sizing(4096, None, None, 1, 64)


def published(name):
    return load_published(PUBLISHED / f"{name}.json")


def test_no_other_division_lets_the_slowest_rank_finish_sooner():
    rng = random.Random(0)
    for _ in range(200):
        count, shares = rng.randint(3, 20), tuple(rng.choice([1, 1, 2, 3, 0.05, 9]) for _ in range(3))
        division = divide(count, shares)
        sizes = [division.size(rank) for rank in range(3)]
        others = [(a, b, count - a - b) for a in range(1, count) for b in range(1, count - a)]
        assert tuple(sizes) in others
        times = [max(size / share for size, share in zip(each, shares, strict=True)) for each in [sizes, *others]]
        assert times[0] == pytest.approx(min(times))


@pytest.mark.parametrize(("rank", "shares"), [(2, (1, 1)), (0, (1, 0)), (0, (1, float("nan"))), (0, ())])
def test_a_shard_needs_a_rank_and_positive_shares(rank, shares):
    with pytest.raises(ValueError, match="positive share"):
        Shard(rank, shares)


@pytest.mark.parametrize("name", ["gpt-oss-120b", "Qwen3.5-27B", "Nemotron-H-56B", "LFM2-1.2B"])
def test_each_rank_holds_and_reads_about_its_share(name):
    model = published(name)
    (whole,) = shard_costs(model, (1,), SIZING).ranks
    for shares in ((1, 1), (3, 1), (1,) * 8):
        for share, rank in zip(shares, shard_costs(model, shares, SIZING).ranks, strict=True):
            assert rank.weights / whole.weights == pytest.approx(share / sum(shares), rel=0.1)
            assert rank.active_bytes / whole.active_bytes == pytest.approx(share / sum(shares), rel=0.15)


def test_a_dense_layer_has_four_gathers_and_its_kv_is_divided():
    model = published("Ministral-3-8B")
    whole, halves = shard_costs(model, (1,), SIZING), shard_costs(model, (1, 1), SIZING)
    assert (whole.gathers, halves.gathers) == (0, 4 * model.spec.layers + 2)
    assert halves.logit_bytes == 4 * model.spec.vocabulary
    assert halves.ranks[0].cache.page == pytest.approx(whole.ranks[0].cache.page / 2, rel=0.01)
