from dataclasses import replace

import pytest

from shoal._errors import CheckpointError, OutOfMemoryError
from shoal.backends.common.sizing import WORKING_BYTES, Sizing, page_bytes, state_bytes
from shoal.cluster.control.planning.costs import Network, Speed
from shoal.cluster.control.planning.planner import Offer, Planner
from shoal.models.sharding import shard_model
from shoal.models.shares import Shard
from tests.backends.support import load
from tests.support.tiny_models.recorded import write_safetensors

SIZING = Sizing(model_context=4096, ctx_size=None, kv_tokens=None, parallel=32, step_tokens=288)
ROOMY = WORKING_BYTES + 10**9


def offer(backend="cpu", device="cpu", memory=ROOMY):
    return Offer(backend, device, memory, Speed(1e9, 1e9))


def plan(model, split, *nodes):
    offers = {str(index): offers for index, offers in enumerate(nodes)}
    return Planner(model, SIZING, split).plan(offers, Network("0")).chosen.chains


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
    with pytest.raises(CheckpointError, match="Gated DeltaNet layers; use --backend cpu on a node"):
        plan(model, "auto", [intel])


def test_a_node_that_lacks_the_cpu_back_end_gets_no_part_of_a_model_with_adapters(tiny):
    model = replace(load(tiny), adapters=("sql",))
    (chain,) = plan(model, "pipeline", [offer("torch", "cuda")], [offer("torch", "cuda"), offer()])
    assert [stage.node for stage in chain.plan.stages] == ["1"] and chain.backends == ("cpu",)
    with pytest.raises(CheckpointError, match="torch back end has no LoRA adapters"):
        plan(model, "pipeline", [offer("torch", "cuda")])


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
    with pytest.raises(CheckpointError, match="torch back end has no tensor split; use --backend cpu"):
        plan(model, "tensor", [cuda], [cuda])
