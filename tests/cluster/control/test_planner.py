"""What the planner makes of a model of 1.7B's shape and of tiny real ones, on nodes and links described to it."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from shoal._errors import CheckpointError, OutOfMemoryError
from shoal.backends.common.sizing import WORKING_BYTES, Sizing, page_bytes, state_bytes
from shoal.cluster.control.costs import Link, Network, NodeSpeed
from shoal.cluster.control.planner import Offer, Planner
from shoal.models.sharding import Shard, shard_model
from tests.backends.support import load
from tests.models.support import load_published
from tests.support.outlines import dense_2b
from tests.support.tiny_models.recorded import PUBLISHED, write_safetensors

MODEL, SIZING = dense_2b(), Sizing(8192, ctx_size=1024, kv_tokens=None, parallel=32, step_tokens=288)
QUICK, SLOW = Link(20e-6, 2e9), Link(5e-3, 1e8)

TINY_SIZING = Sizing(model_context=4096, ctx_size=None, kv_tokens=None, parallel=32, step_tokens=288)
ROOMY = WORKING_BYTES + 10**9


def node(speed=1.0, memory=8e9):
    return [Offer("cpu", "cpu", int(memory), NodeSpeed(150e9 * speed, 13e9 * speed))]


def decide(*nodes, link=QUICK, links=None, split="auto", planner=None):
    """The nodes are a, b, c and so on. `links` has those that differ from `link`, by names such as "ab"."""
    offers = dict(zip("abcdefgh", nodes, strict=False))
    table = {frozenset(pair): (links or {}).get("".join(pair), link) for pair in combinations(offers, 2)}
    network = Network("a", table, {name: f"host-{name}" for name in offers})
    return (planner or Planner(MODEL, SIZING, split)).plan(offers, network)


def placed(decision):
    return decision.chosen.split, "".join(decision.chosen.nodes)


@pytest.mark.parametrize(
    ("delay", "memory", "split"),
    [(2e-5, 8e9, "tensor"), (1e-3, 8e9, "replicas"), (2e-5, 1e9, "tensor"), (5e-3, 1e9, "pipeline")],
)
def test_auto_takes_a_tensor_split_only_over_quick_links_and_says_why(delay, memory, split):
    decision = decide(node(memory=memory), node(memory=memory), link=Link(delay, 2e9))
    assert placed(decision) == (split, "ab")
    assert f"{decision.chosen.rates.one_request:.1f} tokens a second for one request" in decision.reason
    assert f"{delay * 1e3:.2f} ms and 16.0 Gbit/s" in decision.reason
    assert ("replicas can't be used, since a replica needs 1.4 GB" in decision.reason) == (memory == 1e9)
    assert "`" not in decision.reason  # it is shown as it is, so it may mention no setting


def test_a_job_cares_for_load_alone():
    assert placed(decide(node(), node(), planner=Planner(MODEL, SIZING, "auto", load_only=True))) == ("replicas", "ab")


def test_a_node_twice_as_fast_gets_twice_as_much_and_noise_changes_nothing():
    def parts(split, *speeds):
        (chain,) = decide(*map(node, speeds), split=split).chosen.chains
        return [stage.share or len(stage.layers) for stage in chain.plan.stages]

    assert (parts("pipeline", 1, 2), parts("tensor", 1, 2)) == ([8, 16], [50, 100])
    assert (parts("pipeline", 1, 1.2), parts("tensor", 1, 1.2)) == (parts("pipeline", 1, 1), [100, 100])


@pytest.mark.parametrize(("speed", "links"), [(1, {"ac": SLOW, "bc": SLOW}), (1, {"bc": None}), (0.02, {})])
def test_a_slow_node_or_link_is_left_out_unless_the_split_is_named(speed, links):
    nodes = node(memory=1e9), node(memory=1e9), node(speed, 1e9)
    decision = decide(*nodes, links=links)
    assert placed(decision) == ("tensor", "ab") and "left out: host-c" in decision.reason
    assert placed(decide(*nodes, links=links, split="tensor")) == ("tensor", "abc")


def test_a_slow_head_is_left_out_too():
    assert placed(decide(node(0.02), node(), node())) == ("tensor", "bc")


def test_a_slow_node_stays_if_the_model_needs_its_memory():
    nodes = node(memory=7e8), node(memory=7e8), node(0.1, memory=7e8)
    assert sorted(decide(*nodes, link=SLOW).chosen.nodes) == ["a", "b", "c"]


def test_the_nearer_of_two_equal_replicas_is_the_quicker_one_for_routing():
    near, far = decide(node(), node(), link=SLOW).chosen.chains
    assert 1 < near.plan.speed / far.plan.speed < 1.1


def test_a_running_group_is_kept_for_a_small_gain_and_not_for_a_large_one_or_a_lost_node():
    planner = Planner(MODEL, SIZING, "auto")
    first = decide(node(), node(), planner=planner).chosen
    assert placed(decide(node(), node(), node(0.2))) == ("tensor", "abc")
    assert decide(node(memory=7e9), node(), node(0.2), planner=planner).chosen is first
    assert placed(decide(node(), node(), node(), planner=planner)) == ("tensor", "abc")
    assert placed(decide(node(), node(), planner=planner)) == ("tensor", "ab")
    assert placed(decide(node(), planner=planner)) == ("replicas", "a")


@pytest.mark.parametrize("seed", range(6))
def test_shares_follow_memory_where_speed_would_overfill_a_node(seed):
    rng = random.Random(seed)
    weights = [rng.uniform(1, 4) for _ in range(3)]
    memories = [2.1e8 + 1.35e9 * each / sum(weights) for each in weights]  # a tenth more than the model needs
    (chain,) = decide(*(node(rng.uniform(0.3, 3), each) for each in memories), split="tensor").chosen.chains
    assert chain.capacity.pages >= SIZING.least_pages
    assert all(chain.reserved[name] <= memory for name, memory in zip("abc", memories, strict=True))


def test_a_tensor_split_that_does_not_fit_is_refused_with_the_shortfall():
    with pytest.raises(OutOfMemoryError, match=r"over 2 nodes is about 4\d\d MB short"):
        decide(node(memory=6e8), node(memory=6e8), split="tensor")


def offer(backend="cpu", device="cpu", memory=ROOMY):
    return Offer(backend, device, memory, NodeSpeed(1e9, 1e9))


def plan(model, split, *nodes):
    offers = {str(index): offers for index, offers in enumerate(nodes)}
    return Planner(model, TINY_SIZING, split).plan(offers, Network("0")).chosen.chains


@pytest.fixture
def model(tmp_path):
    return lambda case: load(write_safetensors(tmp_path, case))


@pytest.mark.parametrize("case", ["qwen3_5_text", "gemma4_e2b", "gpt_oss_truncated", "glm4_moe_lite"])
@pytest.mark.parametrize("spare", [3 * 10**6, 10**9])
def test_every_stage_has_memory_for_its_weights_windows_and_states(model, case, spare):
    model = model(case)
    (chain,) = plan(model, "pipeline", *[[offer(memory=WORKING_BYTES + spare)]] * model.spec.layers)
    layout = chain.capacity.layout(model)
    # With a node for each layer, a recurrent model has stages with no KV, and shared KV leaves nodes out.
    starts = list(filter(model.can_split_before, range(model.spec.layers)))
    assert [stage.layers.start for stage in chain.plan.stages] == starts
    assert (len(starts) < model.spec.layers) == (case == "gemma4_e2b")
    for stage in chain.plan.stages:
        weights = sum(tensor.size for tensor in model.tensors(stage.layers))
        kv = sum(group.pages * page_bytes(model, group.layers, stage.layers) for group in layout.groups)
        used = weights + kv + layout.state_slots * state_bytes(model, stage.layers) + WORKING_BYTES
        assert used <= chain.reserved[stage.node] <= WORKING_BYTES + spare


def test_only_a_chain_with_openvino_in_it_keeps_every_page(model):
    model, nodes = model("gemma4_dense"), ([offer()], [offer("openvino", "CPU")])
    layouts = [chain.capacity.layout(model) for split in ("pipeline", "auto") for chain in plan(model, split, *nodes)]
    assert [(layout.page_size, len(layout.groups)) for layout in layouts] == [(32, 1), (16, 2), (32, 1)]


def test_a_node_on_auto_uses_its_cpu_for_a_model_that_its_accelerator_cannot_take(model):
    model, intel = model("qwen3_5_text"), offer("openvino", "GPU")
    chains = plan(model, "auto", [intel, offer()], [intel], [offer("torch", "cuda"), offer()])
    assert [(chain.plan.stages[0].node, *chain.backends) for chain in chains] == [("0", "cpu"), ("2", "torch")]
    small = offer("torch", "cuda", memory=WORKING_BYTES)
    assert [chain.backends for chain in plan(model, "auto", [small, offer()])] == [("cpu",)]
    with pytest.raises(OutOfMemoryError, match="short"):
        plan(model, "auto", [small])
    with pytest.raises(CheckpointError, match="Gated DeltaNet layers; use `backend='cpu'` on a node"):
        plan(model, "auto", [intel])


def test_a_node_whose_back_end_has_no_adapters_gets_no_part_of_a_model_with_adapters(tiny):
    model = replace(load(tiny), adapters=("sql",))
    (chain,) = plan(model, "pipeline", [offer("openvino", "GPU")], [offer("openvino", "GPU"), offer()])
    assert [stage.node for stage in chain.plan.stages] == ["1"] and chain.backends == ("cpu",)
    with pytest.raises(CheckpointError, match="openvino back end has no LoRA adapters"):
        plan(model, "pipeline", [offer("openvino", "GPU")])


@pytest.mark.parametrize("case", ["qwen3_5_text", "gemma4_e2b", "gpt_oss_truncated", "glm4_moe_lite"])
def test_every_rank_has_memory_for_its_own_weights_and_cache(model, case):
    model, memory = model(case), WORKING_BYTES + 10**7
    (chain,) = plan(model, "tensor", *[[offer(memory=memory)]] * 3)
    layout, layers = chain.capacity.layout(model), range(model.spec.layers)
    for rank, stage in enumerate(chain.plan.stages):
        own = shard_model(model, Shard(rank, chain.plan.shares))
        weights = sum(tensor.size for tensor in own.tensors(layers))
        kv = sum(group.pages * page_bytes(own, group.layers, layers) for group in layout.groups)
        used = weights + kv + layout.state_slots * state_bytes(own, layers) + WORKING_BYTES
        assert stage.layers == layers and used <= chain.reserved[stage.node] <= memory


def test_a_tensor_group_takes_the_nodes_cpus_and_is_refused_by_name_without_any(model):
    model, cuda = model("qwen3_5_text"), offer("torch", "cuda")
    (chain,) = plan(model, "tensor", [cuda, offer()], [cuda], [offer()])
    assert ([stage.node for stage in chain.plan.stages], chain.backends) == (["0", "2"], ("cpu", "cpu"))
    (alone,) = plan(model, "tensor", [offer()])
    assert alone.plan.shares == ()
    with pytest.raises(CheckpointError, match="torch back end has no tensor split; use `backend='cpu'`"):
        plan(model, "tensor", [cuda], [cuda])


def test_experts_stay_on_the_nodes_disks_only_where_nothing_else_fits():
    model = load_published(PUBLISHED / "gpt-oss-120b.json")
    planner = Planner(model, replace(SIZING, may_use_disk=True), "auto")
    assert decide(node(memory=80e9), node(memory=80e9), planner=planner).chosen.chains[0].capacity.on_disk is None
    decision = decide(node(memory=16e9), node(memory=16e9), planner=planner)
    (chain,) = decision.chosen.chains
    assert placed(decision) == ("pipeline", "ab") and "read from their disks" in decision.reason
    assert 24e9 < chain.capacity.on_disk.expert_share * model.size < 32e9
    with pytest.raises(OutOfMemoryError):
        decide(node(memory=16e9), node(memory=16e9), planner=Planner(model, SIZING, "auto"))
