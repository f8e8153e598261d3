"""A file in llama.cpp's layout is rewritten in Ollama's, and must still be the same model."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import shoal
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.ollama.layout import from_ollama_layout
from shoal.models.build import build_model
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.serving import serving
from tests.support.tiny_models import recorded
from tests.support.tiny_models.families import FAMILIES, write_family, write_family_gguf
from tests.support.tiny_models.ollama_store import rewritten
from tests.support.tiny_models.retrieval import TEXTS, record, write_retriever_gguf

PRE = "tokenizer.ggml.pre"
GEMMA3 = next(name for name, config in FAMILIES.items() if config.get("model_type") == "gemma3_text")
TOWER = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"), np.ones((2, 2), np.float32))


def logprobs(path):
    with shoal.Engine(path, threads=1, kv_tokens=256) as engine:
        return engine.generate([recorded.TOKENS[:40]], shoal.Sampling(max_tokens=0, prompt_logprobs=True))[
            0
        ].prompt_logprobs


def check_same(source, tmp_path, architecture=None, keys=(), names=(), extra=TOWER):
    def renamed(tensors):
        for old, new in dict(names).items():
            assert any(re.search(old, name) for name in tensors), old
            tensors = {re.sub(old, new, name): data for name, data in tensors.items()}
        return tensors | extra

    ollamas = rewritten(source, tmp_path / "sha256-blob", architecture, keys=keys, tensors=renamed)
    assert logprobs(ollamas) == logprobs(source)
    return open_checkpoint(ollamas)


def value(path, key):
    fields = gguf.GGUFReader(path).fields
    return fields[key.replace("*", fields["general.architecture"].contents())].contents()


def moved(path, pairs):
    return dict.fromkeys(pairs) | {new: value(path, old) for old, new in pairs.items()}


@pytest.fixture
def source(tmp_path):
    return lambda case: recorded.write_gguf(tmp_path / "m.gguf", case)


def test_gpt_oss(source, tmp_path):
    keys = {PRE: "default", "*.rope.scaling.type": None, "*.expert_feed_forward_length": None}
    names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    assert check_same(source("gpt_oss_truncated"), tmp_path, "gptoss", keys, names, {}).metadata[PRE] == "gpt-4o"


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_qwen3_5(case, source, tmp_path):
    path = source(case)
    layers = range(value(path, "*.block_count"))
    recurrent = {int(each.name.split(".")[1]) for each in gguf.GGUFReader(path).tensors if "ssm_dt" in each.name}
    heads = [0 if layer in recurrent else value(path, "*.attention.head_count_kv") for layer in layers]
    keys = {"*.attention.head_count_kv": heads, "*.attention.recurrent_layers": None}
    checkpoint = check_same(path, tmp_path, keys=keys, names={"ssm_dt.bias": "ssm_dt"})
    assert "Ollama's own layout" in build_model(checkpoint).spec.vision_refusal
    with pytest.raises(shoal.ShoalError, match="value heads"):
        open_checkpoint(rewritten(path, tmp_path / "old.gguf", keys={"*.ssm.v_head_reordered": False}))


def test_ministral(source, tmp_path):
    path = source("ministral3")
    pairs = {f"*.rope.scaling.yarn_beta_{each}": f"*.rope.scaling.beta_{each}" for each in ("fast", "slow")}
    pairs["*.rope.scaling.yarn_log_multiplier"] = "*.rope.scaling.mscale_all_dim"
    pairs["*.attention.temperature_scale"] = "*.rope.scaling_beta"
    assert check_same(path, tmp_path, keys=moved(path, pairs) | {PRE: "default"}).metadata[PRE] == "tekken"


def test_glm(source, tmp_path):
    path = source("glm4_moe_lite")
    pairs = {f"*.attention.{each}_length_mla": f"*.attention.{each}_length" for each in ("key", "value")}
    check_same(path, tmp_path, "glm4moelite", moved(path, pairs) | {PRE: "default"}, extra={})


def test_lfm2(source, tmp_path):
    keys = {"*.feed_forward_length": 12288, PRE: "default"}
    check_same(source("lfm2"), tmp_path, keys=keys, names={"token_embd_norm": "output_norm"}, extra={})


def test_nemotron(source, tmp_path):
    names = {"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"}
    check_same(source("nemotron_h_latent"), tmp_path, "nemotron_h_omni", {"*.moe_latent_size": None}, names)


def test_gemma4(source, tmp_path):
    path = source("gemma4_moe")
    check_same(path, tmp_path, names={"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
    spm = rewritten(path, tmp_path / "spm.gguf", keys={"tokenizer.ggml.model": "llama"})
    assert open_checkpoint(spm).metadata["tokenizer.ggml.model"] == "gemma4"


def test_gemma3(tmp_path):
    written = write_family_gguf(tmp_path / "written.gguf", write_family(tmp_path / "model", GEMMA3))
    large = {"*.context_length": 131072, "*.rope.scaling.type": "linear", "*.rope.scaling.factor": 8.0}
    large |= {"*.attention.layer_norm_rms_epsilon": 1e-6, "*.rope.freq_base_swa": 500.0}
    path = rewritten(written, tmp_path / "m.gguf", keys=large | {"*.attention.sliding_window_pattern": 2})
    keys = dict.fromkeys(large) | {"*.context_length": 131072, "*.final_logit_softcapping": 30.0}
    keys |= moved(
        path, {"*.rope.freq_base": "*.rope.global.freq_base", "*.rope.freq_base_swa": "*.rope.local.freq_base"}
    )
    keys["*.attention.sliding_window_pattern"] = [layer % 2 == 0 for layer in range(value(path, "*.block_count"))]
    keys["tokenizer.ggml.tokens"] = [*value(path, "tokenizer.ggml.tokens"), "<image_soft_token>"]
    keys["tokenizer.ggml.eos_token_ids"] = [257, 7]
    vocabulary = read_vocabulary(check_same(path, tmp_path, keys=keys))
    assert vocabulary.token_id("<image_soft_token>") is None and 7 in vocabulary.end_tokens


def test_embedding_gemma(tmp_path):
    def renamed(tensors):
        names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
        return {names.get(name, name): data for name, data in tensors.items()}

    keys = {"*.rope.freq_base_swa": None, "*.attention.sliding_window_pattern": [True] * 6}
    path = write_retriever_gguf(tmp_path, "embedding_gemma")
    with serving(rewritten(path, tmp_path / "blob", "gemma3", keys=keys, tensors=renamed), threads=1) as served:
        embeddings = [each["embedding"] for each in served.post("/v1/embeddings", input=TEXTS).json()["data"]]
    expected = np.array(record("embedding_gemma")["embeddings"])  # sentence-transformers'
    np.testing.assert_allclose(embeddings, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=2e-3)


@pytest.mark.parametrize(
    ("architecture", "given", "mended"),
    [
        ("bert", {"precompiled_charsmap": list("AAH/")}, {"precompiled_charsmap": [0, 1, 255]}),
        ("llama", {"tokens": [""] * 128009 + ["<|eot_id|>"]}, {"pre": "llama-bpe"}),
        ("llama", {"tokens": [""] * 128010}, {}),
    ],
)
def test_tokenizers(architecture, given, mended):
    def metadata(keys):
        return {"general.architecture": architecture} | {f"tokenizer.ggml.{key}": each for key, each in keys.items()}

    assert from_ollama_layout(Checkpoint("gguf", Path(), metadata(given), {})).metadata == metadata(given | mended)
