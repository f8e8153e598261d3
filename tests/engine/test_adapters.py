"""LoRA adapters, against PEFT and against weights that have them merged in."""

import json
import random
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.options import LoadOptions
from tests.support.adapters import LINEARS, SMOL_ADAPTERS, SMOL_TOKENS, write_adapter, write_gguf_adapter
from tests.support.models import write_folder, write_gguf
from tests.support.serving import serving
from tests.support.tiny_models.ollama_store import add_model
from tests.support.tiny_models.recorded import write_safetensors

TOKENS = list(range(40, 110))


def scores(engine, adapter=None, tokens=TOKENS):
    (result,) = engine.generate(tokens, shoal.Sampling(max_tokens=0, prompt_logprobs=True), adapter=adapter)
    return np.array([each.logprob for each in result.prompt_logprobs])


def merged_scores(base, adapter, folder):
    shutil.copytree(base, folder)
    weights, halves = load_file(base / "model.safetensors"), load_file(adapter / "adapter_model.safetensors")
    for name in weights:
        if (a := "base_model.model." + name.replace(".weight", ".lora_A.weight")) in halves:
            weights[name] = weights[name] + 2 * halves[a.replace("lora_A", "lora_B")] @ halves[a]
    save_file(weights, folder / "model.safetensors")
    with shoal.Engine(folder, quant="none", threads=1, ctx_size=256) as engine:
        return scores(engine)


@pytest.fixture(scope="module")
def peft(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("lora"), tiny, rank=20, modules=f"{LINEARS}|lm_head")


def test_each_format_equals_the_merged_weights(tiny, peft, tmp_path, monkeypatch):
    expected, base = merged_scores(tiny, peft, tmp_path / "merged"), write_gguf(tmp_path / "m.gguf", tiny, "F32")
    converted = write_gguf_adapter(tmp_path / "a.gguf", peft, {"q_proj": 4, "k_proj": 2})
    for model, adapter, quant in [(tiny, peft, "none"), (base, peft, None), (base, converted, None)]:
        with shoal.Engine(model, quant=quant, threads=2, adapters={"a": adapter}) as engine:
            assert abs(scores(engine, "a") - expected).max() < 0.01 < 0.2 < abs(scores(engine) - expected).max()
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    add_model(tmp_path / "store", "tuned/latest", model=base, adapter=converted)
    with shoal.Engine("tuned", threads=1) as engine:
        assert abs(scores(engine) - expected).max() < 0.01


def test_a_hybrid_model_with_split_projections_equals_the_merged_weights(tmp_path):
    write_safetensors(base := tmp_path / "base", "qwen3_5_moe_text")
    adapter = write_adapter(tmp_path / "a", base, modules=rf"^model.*({LINEARS}|shared_expert\.\w+)")
    with shoal.Engine(base, quant="none", threads=1, ctx_size=256, adapters={"a": adapter}) as engine:
        assert abs(scores(engine, "a") - merged_scores(base, adapter, tmp_path / "merged")).max() < 0.02


def test_each_request_has_the_bits_that_it_has_alone(tiny, peft, tmp_path):
    adapters = {"a": peft, "b": write_adapter(tmp_path, tiny, seed=1, rank=3, modules="q_proj|down_proj")}
    rng, sampling = random.Random(0), shoal.Sampling(max_tokens=12, seed=1, ignore_eos=True, top_logprobs=2)
    cases = [(rng.choice([None, "a", "b"]), TOKENS[: rng.randrange(1, 70)] * 2) for _ in range(12)]
    alone = {}
    for name in (None, *adapters):
        with shoal.Engine(tiny, threads=1, drafts=False, adapters={name: adapters[name]} if name else {}) as engine:
            for index, (own, prompt) in enumerate(cases):
                if own == name:
                    alone[index] = list(engine.generate(prompt, sampling, adapter=name)[0].logprobs)
    with shoal.Engine(tiny, threads=2, adapters=adapters, draft=tiny) as engine:
        streams = [engine.stream(prompt, sampling, adapter=name) for name, prompt in cases]
        assert {i: [each for chunk in s for each in chunk.logprobs] for i, s in enumerate(streams)} == alone


def test_a_hybrid_model_a_draft_model_adapters_a_schema_and_a_disk_hit_compose(tmp_path):
    base, rng = write_safetensors(tmp_path / "base", "qwen3_5_moe_text"), random.Random(0)
    adapters = {
        name: write_adapter(tmp_path / name, base, seed=ord(name), modules=f"^model.*{LINEARS}") for name in "ab"
    }
    schema = {"type": "array", "items": {"enum": ["aaaa", "abab"]}, "minItems": 3}
    prompt, plain = (
        rng.choices(range(256), k=600),
        LoadOptions(ctx_size=768, threads=1, drafts=False, adapters=adapters),
    )
    requests = [
        GenerateRequest(
            [prompt],
            shoal.Sampling(max_tokens=16, seed=rng.randrange(99), top_logprobs=2, json_schema=schema),
            streamed=False,
            adapter=name,
        )
        for name in (None, "a", "b")
    ]
    with closing(Runner.local(base, plain)) as runner:
        alone = [join(runner.submit(replace(each, uses_cache=False)).mailbox.take())[0] for each in requests]
    for is_restart in (False, True):
        with closing(Runner.local(base, plain.replace(drafts=True, draft=base, disk_cache=10**8))) as runner:
            results = [join(handle.mailbox.take())[0] for handle in [runner.submit(each) for each in requests]]
        assert [each.logprobs for each in results] == [each.logprobs for each in alone]
        assert [each.usage.cached_tokens > 500 for each in results] == [is_restart] * 3


def test_an_adapter_is_downloaded_once(tiny, peft, hub):
    hub.add_folder("team/sql", peft)
    with shoal.Engine(tiny, threads=1, adapters={"hub": "team/sql", "local": peft}) as engine:
        assert list(scores(engine, "hub")) == list(scores(engine, "local"))
    hub.repositories.clear()
    shoal.Engine(tiny, threads=1, adapters={"hub": "team/sql"}).close()


def test_a_server_offers_an_adapter_as_a_model(tiny, peft):
    with serving(tiny, adapters={"sql": peft}) as served:
        assert [model.id for model in served.openai.models.list()][:2] == ["tiny", "sql"]
        base, own, again = (
            served.openai.completions.create(model=name, prompt=TOKENS, max_tokens=4, seed=1, logprobs=1)
            for name in ("tiny", "sql", "SQL:latest")
        )
    assert (own.model, own.usage.prompt_tokens_details.cached_tokens) == ("sql", 0)
    assert again.usage.prompt_tokens_details.cached_tokens == 64
    assert base.choices[0].logprobs != own.choices[0].logprobs == again.choices[0].logprobs


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"bias": "all"}, {"init_lora_weights": "pissa"}])
def test_a_variant_that_would_be_wrong_is_refused_by_name(tiny, tmp_path, setting):
    with pytest.raises(shoal.ShoalError, match=next(iter(setting))):
        shoal.Engine(tiny, adapters={"a": write_adapter(tmp_path, tiny, **setting)})


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 3}])
def test_another_models_adapter_is_refused(tiny, tmp_path, other):
    with pytest.raises(shoal.ShoalError, match="another model"):
        shoal.Engine(tiny, adapters={"a": write_adapter(tmp_path / "a", write_folder(tmp_path / "m", **other))})


def test_two_adapters_on_smollm2_match_peft(smol, tmp_path):
    adapters = {name: write_adapter(tmp_path / name, smol, **settings) for name, settings in SMOL_ADAPTERS.items()}
    recorded = json.loads((Path(__file__).parents[1] / "expected/adapters.json").read_text())
    with shoal.Engine(smol, quant="none", ctx_size=64, adapters=adapters) as engine:
        base = scores(engine, None, SMOL_TOKENS)
        for name, expected in recorded.items():
            error = abs(scores(engine, name, SMOL_TOKENS) - expected).max()
            print(name, error, abs(base - expected).max())
            assert error < 0.05 < 0.2 < abs(base - expected).max()
