"""The cost model's formulas, against simulations of what they describe."""

import math
import random
import statistics

import pytest

from shoal.cluster.control.costs import CostModel, Link, Network, NodeSpeed, Work

READING_ONLY = NodeSpeed(multiply=math.inf, bandwidth=1.0)


@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_a_step_reads_the_experts_that_its_tokens_choose_once(tokens):
    rng, dense, experts, active = random.Random(0), 10, 64, 4
    read = [dense + len({e for _ in range(tokens) for e in rng.sample(range(experts), active)}) for _ in range(300)]
    seconds = CostModel(1, 2.0, active / experts, 0).step_seconds(READING_ONLY, Work(74, 14), tokens)
    assert seconds == pytest.approx(statistics.mean(read), rel=0.02)


@pytest.mark.parametrize(("requests", "steps"), [(1, 1), (6, 3), (64, 4)])
@pytest.mark.parametrize("delay", [0.1, 9.0])
def test_a_pipelines_speed_is_that_of_steps_that_queue_at_its_stages(requests, steps, delay):
    durations, free_at, back_at = [3, 7, 4], [0.0] * 3, [0.0] * steps
    for _ in range(500):
        for step in range(steps):
            for stage, duration in enumerate(durations):
                free_at[stage] = max(free_at[stage], back_at[step]) + duration
                back_at[step] = free_at[stage] + delay
    network = Network("a", {frozenset(ends): Link(delay, math.inf) for ends in ("ab", "bc", "ac")})
    stages = [(name, READING_ONLY, Work(each, each)) for name, each in zip("abc", durations, strict=True)]
    rates = CostModel(requests, 2.0, 1.0, 0).pipeline(stages, network)
    assert rates.under_load == pytest.approx(500 * requests / max(back_at), rel=0.01)
