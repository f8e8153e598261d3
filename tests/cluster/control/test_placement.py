import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal._errors import OutOfMemoryError
from shoal.backends.common.sizing import CacheCost
from shoal.cluster.control.placement import Footprint, NodeResources, place, shortfall


def footprint_of(layers, embedding=0, lm_head=0, tied=False, overhead=0, kinds="a", joined=()):
    """Each layer has, by the letters of `kinds` in turn: attention, a state or neither."""
    count, kinds = len(layers), kinds * len(layers)

    def cache(stage):
        own = kinds[stage.start : stage.stop]
        return CacheCost(own.count("a"), 7 * own.count("s"))

    stops = (*(stop for stop in range(1, count) if stop not in joined), count)
    return Footprint(layers, layers, embedding + lm_head * tied, lm_head, lm_head * tied, cache, overhead, stops)


sizes = st.integers(1, 60)
footprints = st.builds(
    footprint_of,
    st.lists(sizes, min_size=1, max_size=7),
    sizes,
    sizes,
    st.booleans(),
    st.integers(0, 9),
    st.text("as-", min_size=1, max_size=4),
    st.sets(st.integers(1, 6), max_size=3),
)
hardware = st.tuples(st.integers(0, 400), st.sampled_from([1.0, 2.0, 5.0]))
clusters = st.lists(hardware, max_size=4).map(lambda rows: [NodeResources(str(i), *r) for i, r in enumerate(rows)])


def in_pipeline_order(nodes):
    return nodes[:1] + sorted(nodes[1:], key=lambda node: node.memory)


def every_split(order, footprint, pages):
    """By brute force: the slowest stage's time, and the number of stages, of each split that fits."""
    count = len(footprint.layers)
    for cuts in itertools.combinations_with_replacement([0, *footprint.stops], len(order) - 1) if order else ():
        ranges = [range(*ends) for ends in itertools.pairwise([0, *cuts, count])]
        stages = [(node, layers) for node, layers in zip(order, ranges, strict=True) if layers]
        if all(footprint.memory(layers, pages) <= node.memory for node, layers in stages):
            yield max(footprint.work(layers) / node.speed for node, layers in stages), len(stages)


@given(clusters, footprints, st.sampled_from(["auto", "pipeline", "replicas"]), st.integers(1, 5), st.integers(1, 40))
def test_every_chain_covers_the_layers_once_and_fits(nodes, footprint, split, least, wanted):
    try:
        chains = place(nodes, footprint, split, least, wanted)
    except OutOfMemoryError:
        assert not [
            1
            for _, stages in every_split(in_pipeline_order(nodes), footprint, least)
            if split != "replicas" or stages == 1
        ]
        return
    used = [stage.node for chain in chains for stage in chain.stages]
    assert len(used) == len(set(used)) > 0
    for chain in chains:
        assert [layer for stage in chain.stages for layer in stage.layers] == list(range(len(footprint.layers)))
        for stage, spare in zip(chain.stages, chain.spare, strict=True):
            assert stage.layers.stop in footprint.stops
            assert footprint.cache(stage.layers).total(least, 1) <= spare
            assert footprint.memory(stage.layers, 0, 0) + spare == nodes[int(stage.node)].memory


@given(clusters, footprints, st.sampled_from(["auto", "pipeline"]))
def test_a_pipeline_is_as_quick_as_any_split_and_a_refusal_names_the_exact_shortfall(nodes, footprint, split):
    order = in_pipeline_order(nodes)
    if not (splits := list(every_split(order, footprint, 2))):
        largest, short = max(order, key=lambda node: node.memory, default=None), shortfall(order, footprint, 2)
        for extra, fits in ((short, True), (short - 1, False)) if largest else ():
            grown = [replace(each, memory=each.memory + extra) if each is largest else each for each in order]
            assert bool(list(every_split(grown, footprint, 2))) == fits
        return
    chains = place(nodes, footprint, split, 2, 2)
    if split == "auto" and all(footprint.memory(range(len(footprint.layers)), 2) <= node.memory for node in order):
        assert [len(chain.stages) for chain in chains] == [1] * len(order)
        return
    (chain,) = chains
    if split == "pipeline":
        assert len(chain.stages) == max(stages for _, stages in splits)
        splits = [each for each in splits if each[1] == len(chain.stages)]
    assert 1 / chain.speed == pytest.approx(min(splits)[0])


def test_a_node_twice_as_fast_gets_twice_the_layers_and_noise_changes_nothing():
    def lengths(*speeds):
        nodes = [NodeResources(str(number), 10_000, speed) for number, speed in enumerate(speeds)]
        return [len(stage.layers) for stage in place(nodes, footprint_of([10] * 24), "pipeline", 1, 1)[0].stages]

    assert (lengths(1, 2), lengths(1, 1.12)) == ([8, 16], [12, 12])


def test_a_model_that_fits_nowhere_is_refused_with_the_shortfall():
    with pytest.raises(OutOfMemoryError, match=r"2 nodes have 2\.0 GB, which is 1\.0 GB short; add a node"):
        place([NodeResources(name, 10**9 + 1, 1) for name in "ab"], footprint_of([10**9] * 3), "auto", 1, 1)
