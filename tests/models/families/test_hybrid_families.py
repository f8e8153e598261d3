"""What is particular to the families with recurrent layers."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shoal import ShoalError
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.models.families import FAMILIES
from shoal.models.parts import state_size
from tests.models.support import median_error
from tests.support.scoring import engine_logprobs, load
from tests.support.tiny_models.recorded import CASES, GGUF_CASES, manifest, write_gguf, write_safetensors

HYBRIDS = [case for case in CASES if case.startswith(("qwen3_5", "qwen3_next", "qwen4", "lfm", "granite", "nemotron"))]


def usually_slow(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("case", usually_slow(HYBRIDS, "nemotron_h"))
def test_each_kind_of_tensor_moves_the_answer(case, tmp_path):
    """By more than the recorded cases allow the reference. A matrix becomes zeros, and a vector is reversed."""
    model = load(write_safetensors(tmp_path, case))

    def kind(tensor):
        return re.sub(r"\.\d+\.", ".", tensor.name)

    def without(chosen):
        return model.map(
            lambda t: t.computed(np.zeros_like if len(t.shape) > 1 else np.flip) if kind(t) == chosen else t
        )

    assert [each for each in set(map(kind, model.tensors())) if not median_error(without(each), case) > 0.001] == []


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("qwen3_next", {"partial_rotary_factor": 0.5}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("lfm2_moe_variant", {"routed_scaling_factor": 1.0}),
        ("granite_hybrid", {"position_embedding_type": "rope"}),
        ("granite_hybrid", {"attention_multiplier": 0.25}),
        ("granite_hybrid", {"embedding_multiplier": 1.0}),
        ("granite_hybrid", {"residual_multiplier": 1.0}),
        ("granite_hybrid", {"logits_scaling": 1.0}),
        ("nemotron_h_latent", {"n_group": 1, "topk_group": 1}),
        ("nemotron_h_variant", {"time_step_limit": [0.3, {"__float__": "Infinity"}]}),
        ("nemotron_h_variant", {"time_step_limit": [0.0, 0.9]}),
    ],
)
def test_each_setting_moves_the_answer(case, change, tmp_path):
    assert median_error(load(write_safetensors(tmp_path, case, **change)), case) > 0.003


def test_the_order_of_value_heads_moves_the_answer(tmp_path):
    model = load(write_safetensors(tmp_path, "qwen3_5"))
    first = replace(model.layers[0].mixer, scan=replace(model.layers[0].mixer.scan, tiled=True))
    tiled = replace(model, layers=(replace(model.layers[0], mixer=first), *model.layers[1:]))
    assert median_error(tiled, "qwen3_5") > 0.003


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_next", "lfm2", "nemotron_h"])
def test_mlx_lms_layout_gives_the_same_answer(case, tmp_path):
    """It moves a convolution's taps to the middle axis, and adds the 1 to Qwen's norms."""
    path = write_safetensors(tmp_path, case) / "model.safetensors"
    tensors = {}
    for name, values in load_file(path).items():
        is_less_one = case.startswith("qwen") and name.endswith("norm.weight") and "linear_attn" not in name
        moved = values.swapaxes(1, 2).copy() if re.search(r"conv(1d)?\.weight", name) else values
        tensors[name.replace("model.language_model", "language_model.model")] = moved + is_less_one
    save_file(tensors, path)
    assert median_error(load(tmp_path), case) < 0.0002


@pytest.mark.parametrize("case", ["qwen3_5_moe", "lfm2_moe", "granite_hybrid_moe", "nemotron_h_latent"])
def test_the_default_quantisation_stays_close_and_spares_what_steers_a_state(case, tmp_path):
    model = build_model(open_checkpoint(write_safetensors(tmp_path, case)))
    mixer = next(layer.mixer for layer in model.layers if state_size(layer.mixer))
    assert (mixer.output.weight.format, mixer.convolution.weight.format) == ("Q8_0", "F32")
    assert median_error(model, case) < 0.1


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "linear_num_value_heads"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc"),
        ("granite_hybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite_hybrid", {"mamba_n_groups": 3}, "mamba_n_groups"),
        ("granite_hybrid", {"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M-MW-"}, "hybrid_override_pattern"),
        ("nemotron_h", {"sliding_window": 64}, "sliding_window"),
        ("nemotron_h_latent", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(case, change, named, tmp_path):
    with pytest.raises(ShoalError, match=named):
        load(write_safetensors(tmp_path, case, **change))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen3_5", "prism.hadamard.version", 1),
        ("lfm2", "lfm2.attention.causal", False),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
    ],
)
def test_gguf_metadata_that_is_not_honoured_is_refused_by_name(case, key, value, tmp_path):
    with pytest.raises(ShoalError, match=key):
        load(write_gguf(tmp_path / "model.gguf", case, **{key: value}))


# LFM3's files have RoPE's frequencies as a tensor.
@pytest.mark.parametrize("case", [case for case in HYBRIDS if (case, "default") in GGUF_CASES and case != "lfm3"])
def test_building_from_gguf_reads_no_weight(case, tmp_path):
    checkpoint = open_checkpoint(write_gguf(tmp_path / "model.gguf", case))
    checkpoint.path.unlink()
    assert build_model(checkpoint).parameters == load(write_safetensors(tmp_path, case)).parameters


@pytest.mark.parametrize("case", usually_slow(HYBRIDS, "nemotron_h_moe"))
def test_a_damaged_setting_is_an_error_of_shoals_own(case, tmp_path):
    paths = [write_safetensors(tmp_path, case)]
    paths += [write_gguf(tmp_path / "model.gguf", case)] if manifest(case)["gguf"] else []
    refusals = 0
    for checkpoint in map(open_checkpoint, paths):
        for key in [key for key in checkpoint.metadata if not key.startswith("tokenizer.")]:
            for value in (None, 0, -1, 1, 7, 0.5, "x", [], [[]], [1, "x"], {"a": 1}):
                try:
                    build_model(replace(checkpoint, metadata={**checkpoint.metadata, key: value}), "none")
                except ShoalError:
                    refusals += 1
    assert refusals > 10


def test_the_example_in_the_docs_is_a_working_family(tmp_path, monkeypatch):
    root = Path(__file__).parents[3]
    (code,) = re.findall(r"```python\n(.*?)```", (root / "docs/families.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) < 50
    exec(code, module := {})
    monkeypatch.setitem(FAMILIES, "bamba", module["FAMILIES"]["bamba"])
    record = json.loads((root / "tests/expected/recorded/example/bamba.json").read_text())
    errors = np.abs(engine_logprobs(write_safetensors(tmp_path, record), backend="cpu") - record["logprobs"])
    assert np.median(errors) < 0.003
    assert errors.max() < 0.05
