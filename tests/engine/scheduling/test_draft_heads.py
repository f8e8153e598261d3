"""The draft heads that have files of their own: EAGLE-3, Gemma 4's assistant, and an MTP head in a GGUF file."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal.backends import select
from shoal.backends.draft_head import HeadExecutor
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints.remote import hub as cache
from shoal.engine.plan import plan_load
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.scheduling import draft_model
from shoal.engine.scheduling.pacing import Pacer
from shoal.options import LoadOptions
from tests.support import models
from tests.support.commands import invoke
from tests.support.local_cluster import LocalCluster, pipeline, tensor
from tests.support.tiny_models import recorded
from tests.support.tiny_models.heads import (
    CHAINS,
    DRAFTS,
    SUBSET,
    records,
    without_branches,
    write_head,
    write_head_gguf,
    write_mtp_file,
    write_target,
)
from tests.support.tiny_models.recorded import TOKENS

# Random weights agree only where a bias leaves few tokens to choose from.
FEW = shoal.Sampling(max_tokens=40, temperature=0.9, seed=3, top_logprobs=2, logit_bias={97: 24, 98: 23})
FILES = [
    (case, kind) for case, record in records().items() for kind in ("safetensors", "gguf")[: 1 + ("gguf" in record)]
]


@pytest.fixture(autouse=True)
def _always_from_the_head(monkeypatch):
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    monkeypatch.setattr(Pacer, "decode_seconds", lambda *_: 1e6)
    monkeypatch.setattr(Pacer, "verifying_seconds", lambda *_: 0.0)
    monkeypatch.setattr("shoal.engine.scheduling.drafts.TextDrafter.propose", lambda *_: {})


def write_pair(root, case, kind="safetensors"):
    record = records()[case]
    target = write_target(root / "target", record["target"])
    return target, write_head_gguf(root / "head.gguf", record) if kind == "gguf" else write_head(root / "head", record)


def run(path, prompts, samplings, **options):
    with shoal.Engine(path, **{"threads": 1, "ctx_size": 256, "backend": "cpu"} | options) as engine:
        results = [(each.tokens, each.logprobs) for s in samplings for each in engine.generate(prompts, s)]
        return results, engine._runner.stats


def generate_afresh(runner, prompt, sampling):
    mailbox = runner.submit(GenerateRequest([prompt], sampling, streamed=False, uses_cache=False)).mailbox
    return join(mailbox.take())


def plan(target, head, *, on_cluster=False, **options):
    return plan_load("m", ModelFiles(target), LoadOptions(draft=head, backend="cpu", **options), on_cluster=on_cluster)


@pytest.fixture
def drafted(monkeypatch):
    """The log probability of each token that a head draws, in order."""
    seen, draft = [], HeadExecutor.draft

    def record(*arguments):
        step = draft(*arguments)
        seen.extend(each.logprob for result in step.result() for each in result.logprobs)
        return step

    monkeypatch.setattr(HeadExecutor, "draft", record)
    return seen


@pytest.mark.parametrize(("case", "kind"), FILES)
def test_a_head_drafts_as_its_reference_does(tmp_path, monkeypatch, drafted, case, kind):
    """Through the engine, from a prompt in chunks, and then from the head's own output."""
    monkeypatch.setattr("shoal.engine.scheduling.pacing.max_prompt_tokens", lambda spec: 48)
    target, head = write_pair(tmp_path, case, kind)
    with shoal.Engine(target, draft=head, quant="none", threads=1, ctx_size=256, backend="cpu") as engine:
        for (length, token), expected in zip(CHAINS, records()[case]["logprobs"], strict=True):
            drafted.clear()
            sampling = shoal.Sampling(max_tokens=8, temperature=0, logit_bias={token: 100})
            generate_afresh(engine._runner, TOKENS[:length], sampling)
            np.testing.assert_allclose(drafted[:DRAFTS], expected, atol=0.01)


@pytest.mark.parametrize("case", ["eagle3", "speculators_qwen3", "assistant"])
def test_later_drafts_are_those_of_a_prompt_with_the_same_tokens(tmp_path, monkeypatch, drafted, case):
    """So accepted and rejected drafts leave the head with the right states."""
    monkeypatch.setattr(draft_model, "_MOST_DRAFTS", 1)
    target, head = write_pair(tmp_path, case)
    with shoal.Engine(target, draft=head, threads=1, ctx_size=256, backend="cpu") as engine:
        (result,) = engine.generate([TOKENS[:30]], replace(FEW, max_tokens=20))
        stats, tokens, along = engine._runner.stats, TOKENS[:30] + list(result.tokens), drafted[:]
        assert stats.drafted_tokens > stats.accepted_drafts > 1
        afresh = []
        for length in range(30, 49):
            drafted.clear()
            generate_afresh(engine._runner, tokens[:length], replace(FEW, max_tokens=3))
            afresh.append(drafted[0])
    assert len(along) > 8 and set(along) <= set(afresh)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("eagle3", {}),
        ("specforge", {"quant": "q4_0"}),
        ("speculators", {}),
        ("speculators_qwen3", {}),
        ("assistant", {"kv_type": "q8_0"}),
        ("assistant_e2b", {"threads": 2}),
    ],
)
def test_its_drafts_change_no_bit_through_preemption_and_prefix_hits(tmp_path, drafted, case, options):
    target, head = write_pair(tmp_path, case)
    prompts = [TOKENS[:150], [*TOKENS[:144], 1], [7], TOKENS[200:240]]
    samplings = [FEW, replace(FEW, temperature=0, prompt_logprobs=True), replace(FEW, n=2, repetition_penalty=1.01)]
    results, stats = run(target, prompts, samplings, draft=head, kv_tokens=320, **options)
    expected, plain = run(target, prompts, samplings, drafts=False, **options)
    assert results == expected and not plain.drafted_tokens
    assert len(drafted) >= stats.drafted_tokens > stats.accepted_drafts > 30
    assert stats.preemptions and stats.cached_tokens and not stats.failed_steps


def eagle3_like_its_target(root):
    """Its attention looks at the token itself, and puts that token's embedding in place of the state."""
    target = write_target(root / "target", "llama")
    own, eye = without_branches(target), np.eye(64, dtype=np.float32)
    attention = {f"{name}_proj.weight": np.zeros((64, 128), np.float32) for name in "qk"}
    attention |= {f"{name}_proj.bias": np.full(64, 8, np.float32) for name in "qk"}
    attention |= {"v_proj.weight": np.hstack([eye, -eye]), "o_proj.weight": eye}
    tensors = {f"midlayer.self_attn.{name}": each for name, each in attention.items()}
    tensors |= {"midlayer.input_layernorm.weight": np.ones(64, np.float32)}
    tensors |= {"midlayer.mlp.down_proj.weight": np.zeros((64, 96), np.float32)}
    tensors |= {"norm.weight": own["model.norm.weight"], "lm_head.weight": own["lm_head.weight"][SUBSET]}
    settings = {"num_attention_heads": 1, "num_key_value_heads": 1, "norm_before_residual": True}
    return target, write_head(root / "head", records()["eagle3"], tensors, **settings)


def assistant_like_its_target(root):
    """It passes the token's embedding through, to its target's final norm and LM head."""
    record, target = records()["assistant"], recorded.write_safetensors(root / "target", "gemma4_dense")
    own = {name.partition("language_model.")[2]: each for name, each in without_branches(target).items()}
    wider = {
        name: [64 if size == 32 and "q_norm" not in name else size for size in shape]
        for name, shape in record["tensors"].items()
    }
    tensors = {f"model.{name}": own[name] for name in ("embed_tokens.weight", "norm.weight")}
    tensors["pre_projection.weight"] = np.eye(64, 128, dtype=np.float32)
    head = write_head(
        root / "head",
        record | {"tensors": wider},
        tensors,
        text_config=record["config"]["text_config"] | {"hidden_size": 64},
    )
    without_branches(head)
    config = target / "config.json"
    config.write_text(config.read_text().replace('"final_logit_softcapping": 4.0', '"final_logit_softcapping": null'))
    return target, head


@pytest.mark.parametrize("write", [eagle3_like_its_target, assistant_like_its_target])
def test_a_head_with_its_targets_probabilities_draws_the_same_tokens(tmp_path, write):
    """Among dozens of likely tokens, so only the request's seed at the right position can make them agree."""
    target, head = write(tmp_path)
    sampling = shoal.Sampling(max_tokens=100, temperature=3, seed=5, logit_bias=dict.fromkeys(SUBSET.tolist(), 100))
    results, stats = run(target, [TOKENS[:100], [7]], [sampling], draft=head, quant="none")
    assert all(len(set(tokens)) > 30 for tokens, _ in results)
    assert stats.accepted_drafts > max(150, 0.9 * stats.drafted_tokens)


@pytest.mark.parametrize("case", ["qwen3_5_moe", "qwen3_next", "glm4_moe_lite", "nemotron_h_latent", "qwen4_exp"])
def test_an_mtp_file_drafts_as_the_head_in_its_models_file_does(tmp_path, drafted, case):
    model = recorded.write_gguf(tmp_path / "m.gguf", case)
    expected, _ = run(model, [TOKENS[:30]], [FEW])
    built_in, drafted[:] = drafted[:], []
    results, stats = run(model, [TOKENS[:30]], [FEW], draft=write_mtp_file(tmp_path / "mtp-m.gguf", model, case))
    assert results == expected and drafted == built_in and stats.accepted_drafts > 3


@pytest.mark.parametrize(
    ("case", "split"), [("eagle3", pipeline(3, 5)), ("speculators", pipeline(1)), ("specforge", tensor(1, 1))]
)
def test_eagle3_drafts_on_a_cluster_as_it_does_on_one_machine(tmp_path, drafted, case, split):
    target, head = write_pair(tmp_path, case)
    expected, _ = run(target, [TOKENS[:70]], [FEW], draft=head)
    local, drafted[:] = drafted[:], []
    with LocalCluster(split).running(target, LoadOptions(threads=1, ctx_size=256, draft=head)) as runner:
        results = generate_afresh(runner, TOKENS[:70], FEW)
    assert [(each.tokens, each.logprobs) for each in results] == expected
    assert drafted == local and runner.stats.accepted_drafts > 3


def test_the_plan_counts_a_head_without_what_it_shares(tmp_path):
    target, head = write_pair(tmp_path, "eagle3")
    alone, shared = plan(target, None), plan(target, head)
    own = plan(
        target, write_head(tmp_path / "own", records()["eagle3"], {"embed_tokens.weight": np.ones((260, 64), "f")})
    )
    assert shared.fixed_bytes - alone.fixed_bytes == shared.parts()["EAGLE-3 head"] > 8 * 384 * 3 * 64 * 4
    assert own.fixed_bytes - shared.fixed_bytes == pytest.approx(260 * 64, rel=0.2)


@pytest.mark.parametrize(
    ("case", "target", "problem"),
    [
        ("eagle3", {"hidden_size": 32}, "a width of 64, and the model has 32"),
        ("eagle3", {"vocab_size": 300}, "a vocabulary of 260, and the model has 300"),
        ("eagle3", {}, "at least 7 layers, and the model has 2"),
        ("speculators", {}, "the state after 4 layers, and the model has 2"),
        ("assistant", {}, "KV cache of a layer of Gemma 4 with a window of 40 and 2 KV heads"),
        ("assistant", "gemma4_e2b", "KV cache of a layer of Gemma 4 with a window of 40 and 2 KV heads"),
        ("qwen3_next", {}, "layers, and the model has 2"),
    ],
)
def test_another_models_head_is_refused(tmp_path, case, target, problem):
    if case in records():
        head = write_head(tmp_path / "head", records()[case])
    else:
        head = write_mtp_file(tmp_path / "h.gguf", recorded.write_gguf(tmp_path / "m.gguf", case), case)
    path = (
        write_target(tmp_path / "m", target)
        if isinstance(target, str)
        else models.write_folder(tmp_path / "m", **target)
    )
    with pytest.raises(shoal.ShoalError, match=f"made for another model: .*{problem}"):
        plan(path, head)


@pytest.mark.parametrize(
    ("tensors", "settings", "problem"),
    [
        ({"d2t": None}, {}, "has no d2t"),
        ({"d2t": np.full(len(SUBSET), 200)}, {}, "tokens outside the vocabulary"),
        ({"mask_hidden": np.ones(64, "f")}, {}, "unexpected tensor, 'mask_hidden'"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [4, 2, "x"]}, "a rising list of layers"),
    ],
)
def test_a_damaged_head_is_refused(tmp_path, tensors, settings, problem):
    head = write_head(tmp_path / "head", records()["eagle3"], tensors, **settings)
    with pytest.raises(shoal.ShoalError, match=problem):
        shoal.Engine(write_target(tmp_path / "m", "llama"), draft=head, threads=1, backend="cpu")


def test_a_head_is_refused_where_it_cannot_run(tmp_path):
    with pytest.raises(shoal.ShoalError, match=r"Gemma 4 assistant reads .* can't draft on a cluster"):
        plan(*write_pair(tmp_path / "a", "assistant"), on_cluster=True)
    planned = plan(*write_pair(tmp_path / "e", "eagle3"))
    for backend in ("mlx", "openvino", "torch"):
        for model in (planned.model, planned.draft.model):
            assert "EAGLE-3 head" in select.requirements(backend, "cpu", model).refusal


@pytest.mark.parametrize(("case", "kind"), [("eagle3", "safetensors"), ("speculators", "gguf"), ("assistant", "gguf")])
def test_a_head_given_as_the_model_says_what_to_do(tmp_path, case, kind):
    with pytest.raises(shoal.ShoalError, match=r"is a draft head .* give the head as --draft"):
        invoke("show", write_pair(tmp_path, case, kind)[1], "--backend", "cpu")


def offers(model, *flags):
    lines = invoke("show", model, "--backend", "cpu", *flags).stdout.splitlines()
    return [shlex.split(line[line.index("--draft") :])[1] for line in lines if "--draft" in line]


@pytest.fixture
def published(tmp_path):
    """A folder with two quantisations of a model, its head, and another model's."""
    (folder := tmp_path / "the files").mkdir()
    for format in ("Q8_0", "F16"):
        models.write_gguf(folder / f"a-long-name-{format}.gguf", write_target(tmp_path / "m", "llama"), format)
    write_head_gguf(folder / "eagle3-m-Q8_0.gguf", records()["eagle3"])
    write_head_gguf(folder / "mtp-other-Q8_0.gguf", records()["assistant"])
    return folder


def test_show_offers_the_head_in_a_folder(published):
    model, head = published / "a-long-name-F16.gguf", str(published / "eagle3-m-Q8_0.gguf")
    assert offers(model) == [head] and offers(model, "--no-drafts") == []
    assert "EAGLE-3 head, on cpu" in invoke("show", model, "--backend", "cpu", "--draft", head).stdout


def test_show_offers_the_head_in_a_repository_and_its_flag_works(hub, published, drafted):
    hub.add_folder("team/m", published)
    name = "team/m:eagle3-m-Q8_0"
    assert offers("team/m") == offers("team/m:F16") == [name] and not hub.sent
    expected, _ = run("team/m", [[7]], [FEW], drafts=False)
    cache.listings.clear()  # as in a new process, where the model is downloaded and its head is not
    assert offers("team/m:Q8_0") == [name]
    assert run("team/m", [[7]], [FEW], draft=name)[0] == expected and drafted
    assert [file for file, _ in hub.sent] == ["a-long-name-Q8_0.gguf", "eagle3-m-Q8_0.gguf"]
    hub.repositories.clear()
    cache.listings.clear()
    assert offers("team/m:Q8_0") == [name] and "eagle3" not in invoke("list").stdout
    assert cache.find_cached(f"{name}.gguf").name == "eagle3-m-Q8_0.gguf"


def test_a_heads_own_repository_needs_the_hub_only_once(hub, tmp_path, drafted):
    target, head = write_pair(tmp_path, "specforge")
    hub.add_folder("team/head", head)
    first, _ = run(target, [[7]], [FEW], draft="team/head")
    hub.repositories.clear()
    drafted.clear()
    assert run(target, [[7]], [FEW], draft="team/head")[0] == first and drafted
    assert "team/head" not in invoke("list").stdout
