import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.plan import plan_load
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.scheduling import draft_model, drafts
from shoal.engine.scheduling.pacing import Pacer
from shoal.models.build import build_model
from shoal.options import LoadOptions
from tests.support.local_cluster import LocalCluster, pipeline, tensor
from tests.support.scoring import reference_hidden
from tests.support.tiny_models.recorded import TOKENS, write_gguf, write_safetensors

RECORDED = json.loads((Path(__file__).parents[2] / "expected" / "mtp.json").read_text())
# Random weights agree only where a bias leaves few tokens to choose from.
FEW = shoal.Sampling(max_tokens=50, temperature=0.9, seed=3, top_logprobs=2, logit_bias={97: 14, 98: 13})


@pytest.fixture(autouse=True)
def _always_from_the_head(monkeypatch):
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    monkeypatch.setattr(Pacer, "decode_seconds", lambda *_: 1e6)
    monkeypatch.setattr(Pacer, "verifying_seconds", lambda *_: 0.0)
    monkeypatch.setattr(drafts.TextDrafter, "propose", lambda *_: {})


def with_head(path):
    return build_model(open_checkpoint(path), "none", mtp=True)


def run(path, prompts, samplings, **options):
    with shoal.Engine(path, **{"threads": 1, "ctx_size": 256} | options) as engine:
        results = [(each.tokens, each.logprobs) for s in samplings for each in engine.generate(prompts, s)]
        return results, engine._runner.stats, engine._runner.model.weight_bytes


@pytest.mark.parametrize("case", RECORDED)
def test_the_head_agrees_with_transformers(tmp_path, case):
    model, count = with_head(write_safetensors(tmp_path, case)), len(RECORDED[case])
    _, logits = reference_hidden(model.mtp, TOKENS[1 : count + 1], reference_hidden(model, TOKENS[:count])[0])
    logprobs = logits[range(count), TOKENS[2 : count + 2]] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(logprobs, RECORDED[case], atol=0.003)


@pytest.mark.parametrize("case", [*RECORDED, "qwen3_5_moe"])
def test_a_gguf_file_has_the_same_head(tmp_path, case):
    paths = write_safetensors(tmp_path / "m", case), write_gguf(tmp_path / "m.gguf", case)
    first, second = ([each.shape for each in with_head(path).mtp.tensors()] for path in paths)
    assert first == second


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe_lite", "qwen4_exp"])
def test_the_engine_gives_the_head_the_right_states(tmp_path, monkeypatch, case):
    """Through a prompt's chunks and rejected drafts, and from the head's own output for a second draft."""
    seen, observe = [], draft_model.ModelDrafter._observe

    def record(drafter, proposal, generated):
        seen.append((len(proposal.sequence.tokens) - len(generated), proposal))
        observe(drafter, proposal, generated)

    monkeypatch.setattr(draft_model.ModelDrafter, "_observe", record)
    monkeypatch.setattr("shoal.engine.scheduling.pacing.max_prompt_tokens", lambda spec: 7)
    path = write_safetensors(tmp_path, case)
    ((tokens, _),), stats, _ = run(
        path,
        [TOKENS[:20]],
        [replace(FEW, max_tokens=24, temperature=1.5, logit_bias=dict.fromkeys(range(97, 100), 20))],
        quant="none",
    )
    model, tokens = with_head(path), TOKENS[:20] + list(tokens)
    states = reference_hidden(model, tokens)[0]
    for length, proposal in seen:
        read, hidden = tokens[1:length], states[: length - 1]
        for token, probability in zip(proposal.tokens[:2], proposal.probabilities, strict=False):
            output, logits = reference_hidden(model.mtp, read, hidden)
            assert np.log(probability) == pytest.approx(logits[-1, token] - np.logaddexp.reduce(logits[-1]), abs=0.03)
            read, hidden = [*read, token], np.concatenate([hidden, output[-1:]])
    assert len(seen) > 3 and stats.drafted_tokens > stats.accepted_drafts > 3


@pytest.mark.parametrize("case", ["qwen3_5_moe", "glm4_moe_lite", "nemotron_h_latent", "qwen4_exp"])
def test_its_drafts_change_no_bit_through_preemption_and_prefix_hits(tmp_path, monkeypatch, case):
    monkeypatch.setattr(draft_model, "CONTEXT", 64)
    monkeypatch.setattr(draft_model, "KEPT", 32)
    path, prompts = write_gguf(tmp_path / "m.gguf", case), [TOKENS[:70], [*TOKENS[:64], 1], [7], TOKENS[100:140]]
    samplings = [FEW, replace(FEW, temperature=0, prompt_logprobs=True), replace(FEW, n=3, max_tokens=20)]
    results, stats, size = run(path, prompts, samplings, kv_tokens=256)
    expected, plain, plain_size = run(path, prompts, samplings, drafts=False)
    assert results == expected and size > plain_size and not plain.drafted_tokens
    assert stats.drafted_tokens > stats.accepted_drafts > 50
    assert stats.preemptions and stats.cached_tokens and not stats.failed_steps


@pytest.mark.parametrize("split", [pipeline(2), tensor(1, 1)], ids=["pipeline", "tensor"])
def test_on_a_cluster_it_drafts_as_it_does_on_one_machine_if_the_head_has_room(tmp_path, caplog, split):
    path, options = write_safetensors(tmp_path, "qwen3_5"), LoadOptions(threads=1, ctx_size=256)
    expected, local, _ = run(path, [TOKENS[:70]], [FEW])
    for memory, accepted in ((10**9, local.accepted_drafts), (1000, 0)):
        with LocalCluster(split, head_memory=memory).running(path, options) as runner:
            results = join(runner.submit(GenerateRequest([TOKENS[:70]], FEW, streamed=False)).mailbox.take())
        assert [(each.tokens, each.logprobs) for each in results] == expected
        assert runner.stats.accepted_drafts == accepted
    assert local.accepted_drafts > 10 and "the cluster's head can't spare" in caplog.text


@pytest.mark.parametrize("fault", ["has no tensor mtp.pre_fc_norm_embedding", "that the KV cache may use"])
def test_a_head_that_cannot_be_used_is_left_out(tmp_path, monkeypatch, caplog, fault):
    file = write_safetensors(tmp_path, "qwen3_next") / "model.safetensors"
    if fault == "that the KV cache may use":
        least = plan_load("m", ModelFiles(tmp_path), LoadOptions(ctx_size=256)).least_bytes
        monkeypatch.setattr("shoal._host.free_memory", lambda: least + 1000)
    else:
        save_file({name: each for name, each in load_file(file).items() if "norm_embedding" not in name}, file)
    ((tokens, _),), stats, _ = run(tmp_path, [[7]], [FEW])
    assert len(tokens) == 50 and not stats.drafted_tokens
    assert "the MTP head is left out" in caplog.text and fault in caplog.text
