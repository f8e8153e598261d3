import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal._errors import OutOfMemoryError
from shoal.backends.common.sizing import CacheCost
from shoal.cluster.control.placement import Footprint, NodeResources, place_pipeline, place_replicas, shortfall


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


@given(clusters, footprints, st.booleans(), st.integers(1, 5), st.integers(1, 40))
def test_every_chain_covers_the_layers_once_and_fits(nodes, footprint, replicas, least, wanted):
    try:
        if replicas:
            chains = [[stage] for stage in place_replicas(nodes, footprint, least)]
        else:
            chains = [place_pipeline(nodes, footprint, least, wanted)]
    except OutOfMemoryError:
        splits = [*every_split(nodes, footprint, least), *every_split(in_pipeline_order(nodes), footprint, least)]
        assert not [1 for _, stages in splits if not replicas or stages == 1]
        return
    used = [stage.node for chain in chains for stage in chain]
    assert len(used) == len(set(used)) > 0
    for chain in chains:
        assert [layer for stage in chain for layer in stage.layers] == list(range(len(footprint.layers)))
        for stage in chain:
            assert stage.layers.stop in footprint.stops
            assert footprint.memory(stage.layers, least) <= nodes[int(stage.node)].memory


@given(clusters, footprints)
def test_a_pipeline_is_as_quick_as_any_split_and_a_refusal_names_the_exact_shortfall(nodes, footprint):
    order = in_pipeline_order(nodes)
    if not (splits := [*every_split(nodes, footprint, 2), *every_split(order, footprint, 2)]):
        largest, short = max(order, key=lambda node: node.memory, default=None), shortfall(order, footprint, 2)
        for extra, fits in ((short, True), (short - 1, False)) if largest else ():
            grown = [replace(each, memory=each.memory + extra) if each is largest else each for each in order]
            assert bool(list(every_split(grown, footprint, 2))) == fits
        return
    chain = place_pipeline(nodes, footprint, 2, 2)
    assert len(chain) == max(stages for _, stages in splits)
    slowest = max(footprint.work(stage.layers) / nodes[int(stage.node)].speed for stage in chain)
    assert slowest == pytest.approx(min(seconds for seconds, stages in splits if stages == len(chain)))


def test_equal_nodes_keep_their_order_whatever_their_free_memory():
    nodes = [NodeResources(name, memory, 1) for name, memory in zip("abc", (9000, 9002, 9001), strict=True)]
    assert [stage.node for stage in place_pipeline(nodes, footprint_of([10] * 6, 5, 5), 1, 1)] == ["a", "b", "c"]


def test_a_model_that_fits_nowhere_is_refused_with_the_shortfall():
    with pytest.raises(OutOfMemoryError, match=r"2 nodes have 2\.0 GB, which is 1\.0 GB short; add a node"):
        place_pipeline([NodeResources(name, 10**9 + 1, 1) for name in "ab"], footprint_of([10**9] * 3), 1, 1)
