"""What the recorded cases don't show of Gemma 4, gpt-oss, DeepSeek V3, GLM and Ministral 3."""

import copy
import json
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shoal import ShoalError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import FileTensor, Tensor, constant
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.families import FAMILIES
from shoal.models.parts import DenseAndExperts, Experts, Heads, Linear, Mlp, Rope, TopKRouting
from shoal.models.spec import Layer, ModelSpec
from tests.models.support import median_error
from tests.support.scoring import load
from tests.support.tiny_models.recorded import manifest, write_gguf, write_safetensors


def changed(part, kind, change):
    """A model in which each part of a kind has the fields that `change` gives, or is a function that gives."""
    if isinstance(part, kind):
        return replace(part, **change(part) if callable(change) else change)
    if isinstance(part, tuple):
        return tuple(changed(each, kind, change) for each in part)
    if not is_dataclass(part) or isinstance(part, Tensor):
        return part
    return replace(part, **{each.name: changed(getattr(part, each.name), kind, change) for each in fields(part)})


def with_text_config(case, **changes):
    record = copy.deepcopy(manifest(case))
    record["config"].get("text_config", record["config"]).update(changes)
    return record


_PARTS = {
    "per-layer embeddings": ("gemma4_e2b", Layer, {"input": None}),
    "the latest cache": ("gemma4_e2b", Heads, lambda heads: {"kv_layer": 0} if heads.kv_layer == 1 else {}),
    "layer scalars": ("gemma4_dense", Layer, {"output_scale": None}),
    "the values' norm": ("gemma4_dense", Heads, {"value_norm": None}),
    "Gemma's window": ("gemma4_dense", Heads, {"window": None}),
    "the soft cap": ("gemma4_dense", ModelSpec, {"logit_cap": None}),
    "proportional RoPE": ("gemma4_dense", Rope, lambda rope: {"frequencies": tuple(filter(None, rope.frequencies))}),
    "the experts' scales": ("gemma4_moe", TopKRouting, {"expert_scales": None}),
    "the router's norm": ("gemma4_moe", DenseAndExperts, lambda part: {"router_norm": part.experts_norm}),
    "sinks": ("gpt_oss_mxfp4", Heads, {"sinks": None}),
    "gpt-oss's window": ("gpt_oss_mxfp4", Heads, {"window": None}),
    "the clamp": ("gpt_oss_mxfp4", Mlp, {"clamp": 1e9}),
    "the quick GELU": ("gpt_oss_mxfp4", Mlp, {"activation": "silu"}),
    "the experts' biases": ("gpt_oss_mxfp4", Mlp, lambda mlp: {"gate": Linear(mlp.gate.weight)}),
    "the router's bias": ("gpt_oss_mxfp4", Experts, lambda part: {"router": Linear(part.router.weight)}),
    "YaRN's scale": ("gpt_oss_mxfp4", Rope, {"scale": 1.0}),
    "mscale_all_dim": ("deepseek_v3", Heads, {"scale": 48**-0.5}),
    "mscale": ("deepseek_v3_variant", Rope, {"scale": 1.0}),
    "groups": ("deepseek_v3", TopKRouting, {"groups": 1, "active_groups": 1}),
    "the selection bias": ("glm4_moe_lite", TopKRouting, {"selection_bias": constant(0, 8)}),
    "the routed scale": ("glm4_moe_lite", TopKRouting, {"scale": 1.0}),
    "the shared expert": ("glm4_moe_lite", Experts, {"shared": None}),
    "the queries' growth": ("ministral3", Rope, {"growth": None}),
}


@pytest.mark.parametrize(("case", "kind", "change"), _PARTS.values(), ids=_PARTS)
def test_a_recorded_case_fails_without_each_part(case, kind, change, tmp_path):
    assert median_error(changed(load(write_safetensors(tmp_path, case)), kind, change), case) > 0.003


def test_a_gpt_oss_file_that_does_not_say_has_untruncated_yarn(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", "gpt_oss_truncated", **{"gpt-oss.rope.scaling.yarn_truncate": None})
    published = load(write_safetensors(tmp_path, "gpt_oss_mxfp4"))
    assert {layer.heads.rope for layer in load(path).layers} == {published.layers[0].heads.rope}
    truncated = load(write_gguf(tmp_path / "b.gguf", "gpt_oss_truncated")).layers[0].heads.rope
    assert median_error(changed(published, Heads, {"rope": truncated}), "gpt_oss_mxfp4") > 0.003


def test_a_glm_file_that_names_no_scoring_has_sigmoid_routers(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", "glm4_moe_lite", **{"deepseek2.expert_gating_func": None})
    assert load(path).layers[1].mlp.routing.scoring == "sigmoid"


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (384, (1, 1))])
def test_a_file_that_names_no_groups_has_them_only_at_deepseek_v3s_size(experts, groups, tmp_path):
    stored = manifest("deepseek_v3")["gguf"]["default"]["metadata"]
    keys = {key: value for key, (value, *_) in stored.items() if "group" not in key}
    keys |= {"deepseek2.block_count": 61, "deepseek2.expert_count": experts}
    table = FileTensor("token_embd.weight", "F32", (129280, 64), tmp_path, 0)
    tensors = TensorLoader(Checkpoint("gguf", tmp_path, keys, {table.name: table}))
    config = FAMILIES["deepseek_v3"].gguf_config(CheckpointConfig(tmp_path, keys, "deepseek2."), tensors)
    assert (config["n_group"], config["topk_group"]) == groups


def test_a_quantised_kv_b_is_split(tmp_path):
    record = copy.deepcopy(manifest("deepseek_v3"))
    for name, entry in record["gguf"]["kv_b"]["tensors"].items():
        entry[0] = "Q8_0" if "attn_kv_b" in name else entry[0]
    exact = load(write_gguf(tmp_path / "a.gguf", "deepseek_v3", "kv_b")).layers[0].mixer
    rounded = load(write_gguf(tmp_path / "b.gguf", record, "kv_b")).layers[0].mixer
    for name in ("key_up", "value_up"):
        assert getattr(rounded, name).format == "Q8_0"
        np.testing.assert_allclose(getattr(rounded, name).dense(), getattr(exact, name).dense(), atol=0.003)


def _as_mlx_lm(name, values):
    """The tensors that mlx-lm makes of one."""
    if name.endswith("kv_b_proj.weight"):
        heads = values.reshape(4, -1, values.shape[1])
        return {"kv_b_proj": {"embed_q": heads[:, :32].swapaxes(1, 2), "unembed_out": heads[:, 32:]}}
    for old, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        if name.endswith((f"mlp.experts.{old}", f"mlp.experts.{old}_bias")):
            old, kind, values = (f"{old}_bias", "bias", values) if values.ndim == 2 else (old, "weight", values.mT)
            return {old: {f"{role}_proj.{kind}": values[:, i :: len(roles)] for i, role in enumerate(roles)}}
        if name.endswith(f"experts.{old}"):
            names = (f"switch_glu.{role}_proj.weight" for role in roles)
            return {old: dict(zip(names, np.split(values, len(roles), axis=1), strict=True))}
    return {name: {name: values}}


@pytest.mark.parametrize("case", ["gemma4_moe", "gpt_oss_truncated", "glm4_moe_lite"])
def test_the_layouts_of_mlx_lm_load(case, tmp_path):
    path = write_safetensors(tmp_path, case) / "model.safetensors"
    before = load_file(path)
    after = {
        name.replace(old, new): np.ascontiguousarray(part)
        for name, values in before.items()
        for old, parts in _as_mlx_lm(name, values).items()
        for new, part in parts.items()
    }
    assert len(after) > len(before)
    save_file(after, path)
    assert median_error(load(tmp_path), case) < 0.0002


def test_transposed_experts_read_only_their_own_matrices(tmp_path, monkeypatch):
    expert = load(write_safetensors(tmp_path, "gpt_oss_truncated")).layers[0].mlp.experts[2]
    rows, read = set(), FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda self, *span: rows.update(range(*span)) or read(self, *span))
    expert.up.weight.read(80, 96)
    assert rows == set(range(2 * 64, 3 * 64))


def test_mistrals_own_copy_of_the_weights_is_passed_over(tmp_path):
    folder = write_safetensors(tmp_path, "ministral3")
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"tok_embeddings.weight": np.ones((260, 64), np.float32)}, folder / "consolidated.safetensors")
    assert median_error(load(folder), "ministral3") < 0.0002


_GROWING = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.1}


@pytest.mark.parametrize(
    ("case", "key", "value", "named"),
    [
        ("gemma4_dense", "use_bidirectional_attention", "all", None),
        ("gemma4_dense", "attn_logit_softcapping", 50.0, None),
        ("gemma4_dense", "per_layer_config", {"0": {"sliding_window": 8}}, "per_layer_config to 'sliding_window'"),
        ("gemma4_dense", "rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gemma4_dense", "model_type", "gemma4_assistant", "gemma4_assistant"),
        ("gemma4_e4b", "num_kv_shared_layers", 3, None),
        ("gemma4_e4b", "vocab_size_per_layer_input", 100, None),
        ("gemma4_moe", "top_k_experts", 5, None),
        ("gpt_oss_truncated", "swiglu_alpha", 1.0, None),
        ("gpt_oss_truncated", "num_experts_per_tok", 5, None),
        ("gpt_oss_truncated", "quantization_config", {"quant_method": "bitsandbytes"}, None),
        ("deepseek_v3", "scoring_func", "softmax", None),
        ("deepseek_v3", "topk_method", "group_limited_greedy", None),
        ("deepseek_v3", "moe_layer_freq", 2, None),
        ("deepseek_v3", "n_group", 3, None),
        ("deepseek_v3", "topk_group", 1, None),
        ("deepseek_v3", "kv_lora_rank", 1024, None),
        ("glm4_moe_lite", "partial_rotary_factor", 0.5, None),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"], None),
        ("ministral3", "is_causal", False, None),
        ("ministral3", "rope_parameters", _GROWING | {"partial_rotary_factor": 0.5}, "llama_4_scaling_beta"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(case, key, value, named, tmp_path_factory):
    with pytest.raises(ShoalError, match=named or key):
        load(write_safetensors(tmp_path_factory.mktemp("model"), with_text_config(case, **{key: value})))


@pytest.mark.parametrize(
    ("case", "layout", "key", "value"),
    [
        ("gemma4_dense", "default", "gemma4.attention.value_length_swa", 16),
        ("gemma4_dense", "default", "gemma4.rope.dimension_count_swa", 16),
        ("gemma4_dense", "default", "gemma4.attention.causal", False),
        ("gemma4_dense", "default", "gemma4.attention.sliding_window_pattern", [True]),
        ("gpt_oss_truncated", "default", "gpt-oss.rope.freq_base_swa", 5.0),
        ("deepseek_v3", "default", "deepseek2.expert_gating_func", 4),
        ("deepseek_v3", "softmax", "deepseek2.expert_group_count", 4),
        ("ministral3", "default", "mistral3.attention.scale", 0.5),
    ],
)
def test_a_gguf_key_that_is_not_honoured_is_refused_by_name(case, layout, key, value, tmp_path):
    with pytest.raises(ShoalError, match=key):
        load(write_gguf(tmp_path / "model.gguf", case, layout, **{key: value}))
