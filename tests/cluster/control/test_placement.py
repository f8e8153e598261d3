import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal._errors import OutOfMemoryError
from shoal.cluster.control.placement import Demand, Machine, place, shortfall


def demand_of(layers, embedding=0, head=0, tied=False, overhead=0):
    pages = tuple(range(len(layers) + 1))
    return Demand(tuple(layers), tuple(layers), head if tied else embedding, head, tied, pages, overhead)


sizes = st.integers(1, 60)
demands = st.builds(demand_of, st.lists(sizes, min_size=1, max_size=7), sizes, sizes, st.booleans(), st.integers(0, 9))
hardware = st.tuples(st.integers(0, 400), st.sampled_from([1.0, 2.0, 5.0]), st.sampled_from([True, True, True, False]))
clusters = st.lists(hardware, min_size=1, max_size=4).map(
    lambda rows: [Machine(str(i), *r) for i, r in enumerate(rows)]
)


def in_order(machines):
    usable = [machine for machine in machines if machine.can_run]
    return usable[:1] + sorted(usable[1:], key=lambda machine: machine.memory)


def every_split(order, demand, pages):
    """By brute force: the slowest stage's time, and the number of stages, of each split that fits."""
    count = len(demand.layers)
    for cuts in itertools.combinations_with_replacement(range(count + 1), max(len(order) - 1, 0)) if order else ():
        ranges = [range(*ends) for ends in itertools.pairwise([0, *cuts, count])]
        stages = [(machine, layers) for machine, layers in zip(order, ranges, strict=True) if layers]
        if all(demand.memory(layers, pages) <= machine.memory for machine, layers in stages):
            yield max(demand.work(layers) / machine.speed for machine, layers in stages), len(stages)


@given(clusters, demands, st.sampled_from(["auto", "pipeline", "replicas"]), st.integers(1, 5), st.integers(1, 40))
def test_every_chain_covers_the_layers_once_and_fits(machines, demand, split, least, wanted):
    try:
        chains = place(machines, demand, split, least, wanted)
    except OutOfMemoryError:
        assert not [
            1 for _, stages in every_split(in_order(machines), demand, least) if split != "replicas" or stages == 1
        ]
        return
    used = [share.node for chain in chains for share in chain.shares]
    assert len(used) == len(set(used)) > 0
    for chain in chains:
        assert [layer for share in chain.shares for layer in share.layers] == list(range(len(demand.layers)))
        assert chain.spare_pages >= least
        for share in chain.shares:
            machine = machines[int(share.node)]
            assert machine.can_run
            assert demand.memory(share.layers, chain.spare_pages) <= machine.memory


@given(clusters, demands, st.sampled_from(["auto", "pipeline"]))
def test_a_pipeline_is_as_quick_as_any_split_and_a_refusal_names_the_exact_shortfall(machines, demand, split):
    order = in_order(machines)
    if not (splits := list(every_split(order, demand, 2))):
        largest, short = max(order, key=lambda machine: machine.memory, default=None), shortfall(order, demand, 2)
        for extra, fits in ((short, True), (short - 1, False)) if largest else ():
            grown = [replace(each, memory=each.memory + extra) if each is largest else each for each in order]
            assert bool(list(every_split(grown, demand, 2))) == fits
        return
    chains = place(machines, demand, split, 2, 2)
    if split == "auto" and all(demand.memory(range(len(demand.layers)), 2) <= machine.memory for machine in order):
        assert [len(chain.shares) for chain in chains] == [1] * len(order)
        return
    (chain,) = chains
    if split == "pipeline":
        assert len(chain.shares) == max(stages for _, stages in splits)
        splits = [each for each in splits if each[1] == len(chain.shares)]
    assert 1 / chain.speed == pytest.approx(min(splits)[0])


def test_a_node_twice_as_fast_gets_twice_the_layers_and_noise_changes_nothing():
    def lengths(*speeds):
        machines = [Machine(str(number), 10_000, speed) for number, speed in enumerate(speeds)]
        return [len(share.layers) for share in place(machines, demand_of([10] * 24), "pipeline", 1, 1)[0].shares]

    assert (lengths(1, 2), lengths(1, 1.12)) == ([8, 16], [12, 12])


def test_a_model_that_fits_nowhere_is_refused_with_the_shortfall():
    with pytest.raises(OutOfMemoryError, match=r"2 nodes have 2\.0 GB, which is 1\.0 GB short; add a node"):
        place([Machine(name, 10**9 + 1, 1) for name in "ab"], demand_of([10**9] * 3), "auto", 1, 1)
