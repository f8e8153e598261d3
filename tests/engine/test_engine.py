import asyncio
import gc
import json
import math
import multiprocessing
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal import Sampling
from shoal.engine import results
from shoal.engine.scheduling.pacing import Pacer
from tests.backends.cpu.support import MODEL_FORMATS
from tests.support.models import END, write_folder, write_gguf
from tests.support.platforms import needs_posix
from tests.support.serving import wait_until

# Equal logprobs for the top 20 at every position stand for equal logits: they are exact functions of them.
EXACT = Sampling(max_tokens=40, seed=0, temperature=1.0, ignore_eos=True, top_logprobs=20)
ENDLESS = Sampling(ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    with shoal.Engine(tiny, parallel=4) as engine:
        yield engine


def scores(results):
    return [result.logprobs for result in results]


def test_real_logits_have_the_same_bits_alone_batched_cached_preempted_and_on_one_thread(smol, monkeypatch):
    prompts = [f"{'A shared opening that fills more than one page of the cache. ' * 3}Number {n} is" for n in range(5)]
    with shoal.Engine(smol, threads=1, parallel=1, drafts=False) as engine:
        alone = engine.generate(prompts, EXACT)
        assert (alone[0].usage.cached_tokens, alone[1].usage.cached_tokens) == (0, 32)
    monkeypatch.setattr("shoal.engine.scheduling.pacing.max_prompt_tokens", lambda spec: 7)
    with shoal.Engine(smol, threads=2, kv_tokens=192) as engine:
        assert scores(engine.generate(prompts[::-1], EXACT)) == scores(alone)[::-1]
        assert engine._runner.stats.preemptions > 0


@pytest.mark.parametrize("format", MODEL_FORMATS)
def test_drafts_change_no_bit_in_any_format(tmp_path, monkeypatch, format):
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    path = write_gguf(tmp_path / "m.gguf", write_folder(tmp_path, hidden_size=256, intermediate_size=256), format)
    few = replace(EXACT, max_tokens=140, logit_bias={97: 12, 98: 10})
    cases = [
        few,
        replace(few, frequency_penalty=0.02, repetition_penalty=1.05),
        replace(few, regex="(aab|ab)*c", max_tokens=30),
    ]
    results = []
    for drafts in (False, True):
        with shoal.Engine(path, drafts=drafts) as engine:
            results.append([scores(engine.generate(["abab", "b"], case)) for case in cases])
            stats = engine._runner.stats
            assert (0 < stats.accepted_drafts < stats.drafted_tokens) == drafts
    assert results[0] == results[1]


def test_choices_differ_and_the_first_is_the_run_alone(engine):
    results = engine.generate(["a", "b"], replace(EXACT, n=3))
    assert [result.index for result in results] == list(range(6))
    assert len({tuple(result.tokens) for result in results[:3]}) == 3
    assert scores(results[::3]) == scores(engine.generate("a", EXACT) + engine.generate([98], EXACT))


def test_answers_end_at_end_tokens_stop_ids_and_the_context(engine):
    ending = Sampling(max_tokens=3, logit_bias={END: 100})
    (result,) = engine.generate("a", ending)
    assert (result.text, result.tokens, result.finish_reason) == ("", [END], "stop")
    assert engine.generate("a", replace(ending, ignore_eos=True))[0].tokens == [END] * 3
    assert engine.generate("a", Sampling(logit_bias={98: 100}, stop_token_ids=[98]))[0].tokens == [98]
    (result,) = engine.generate("a" * 1020, ENDLESS)
    assert (len(result.tokens), result.finish_reason) == (4, "length")


def test_the_checkpoints_sampling_defaults_apply_until_overridden(tmp_path):
    (write_folder(tmp_path) / "generation_config.json").write_text('{"top_k": 1, "temperature": "warm"}')
    with shoal.Engine(tmp_path) as engine:
        default, greedy, free = (
            engine.generate("a", Sampling(max_tokens=20, **options))[0].tokens
            for options in ({}, {"temperature": 0}, {"top_k": 0})
        )
    assert default == greedy != free


def test_streams_give_the_unstreamed_text_with_for_and_async_for(engine):
    async def gather():
        return [chunk.text async for chunk in engine.stream("a", EXACT)]

    text = engine.generate("a", EXACT)[0].text
    assert "".join(chunk.text for chunk in engine.stream("a", EXACT)) == "".join(asyncio.run(gather())) == text


def test_leaving_a_stream_cancels_it_within_a_step(engine, steps):
    steps.hold()
    stream = engine.stream("a", ENDLESS)
    steps.permits.release()
    for _ in stream:
        break
    steps.resume()
    wait_until(lambda: not engine._runner.stats.running)
    assert len(steps.seen) <= 2 and engine._runner.stats.pages_held == 0


def test_a_reader_that_falls_behind_pauses_only_its_own_request(engine, monkeypatch):
    monkeypatch.setattr(results, "MAX_UNREAD_CHUNKS", 8)
    sampling = replace(EXACT, n=4, max_tokens=100)
    stream = engine.stream("a", sampling)
    expected = engine.generate("a", sampling)
    assert len(stream._mailbox._chunks) < 8 + 4
    chunks = list(stream)
    assert ["".join(c.text for c in chunks if c.index == i) for i in range(4)] == [result.text for result in expected]


def test_logits_that_are_not_numbers_fail_only_their_request(tmp_path):
    tensors = load_file(write_folder(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.inf
    save_file(tensors, tmp_path / "model.safetensors")
    with shoal.Engine(tmp_path, quant="none") as engine:
        sampling = replace(EXACT, logit_bias={0: -math.inf})
        expected, beside = engine.generate("a", sampling)[0].text, engine.stream("a", sampling)
        with pytest.raises(shoal.ShoalError, match="not numbers"):
            engine.generate([[97, 0, 97]], sampling)
        assert "".join(chunk.text for chunk in beside) == expected


@pytest.mark.parametrize("name", ["embed_tokens", "norm", "layers.1.mlp.down_proj"])
@pytest.mark.parametrize("quant", ["none", "q8_0"])
def test_weights_that_hold_nan_fail_the_load(tmp_path, name, quant):
    tensors = load_file(write_folder(tmp_path) / "model.safetensors")
    tensors[f"model.{name}.weight"].flat[7] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(shoal.ShoalError, match=rf"{name}\.weight in .* holds NaN"):
        shoal.Engine(tmp_path, quant=quant)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@needs_posix
def test_an_engine_used_after_a_fork_says_so(engine):
    def child():
        for use in (lambda: engine.generate("a", EXACT), lambda: next(stream)):
            with pytest.raises(shoal.ShoalError, match="before this process forked"):
                use()
        engine.close()

    stream = engine.stream("a", EXACT)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert "".join(chunk.text for chunk in stream) == engine.generate("a", EXACT)[0].text


def test_constraints_hold_for_a_model_that_knows_nothing(engine):
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 90}, "s": {"type": "string", "maxLength": 5}},
        "required": ["n", "s"],
        "additionalProperties": False,
    }
    for result in engine.generate("a", Sampling(n=8, json_schema=schema)):
        jsonschema.validate(json.loads(result.text), schema)
    for result in engine.generate("a", Sampling(n=8, regex=r"\d{2}/[é🙂]+!", ignore_eos=True)):
        assert re.fullmatch(r"[0-9]{2}/[é🙂]+!", result.text) and result.finish_reason == "stop"
    assert {r.text for r in engine.generate("a", Sampling(n=30, seed=0, grammar='root ::= "yes" | "no"'))} == {
        "yes",
        "no",
    }


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 2},
        {"max_tokens": 1.5},
        {"n": 0},
        {"seed": True},
        {"stop": [1]},
        {"logit_bias": {260: 1}},
        {"logit_bias": {1: math.inf}},
        {"stop_token_ids": [-1]},
        {"regex": "("},
        {"grammar": "root ::= nothing"},
        {"json_schema": {"type": "array", "contains": {"const": 1}}},
        {"json_schema": {"type": "array", "contains": {"const": 1}, "x-guidance": {"lenient": True}}},
        {"json_schema": {"$ref": "other.json"}},
    ],
)
def test_bad_options_are_refused_by_name(engine, options):
    with pytest.raises(shoal.ShoalError, match=next(iter(options))):
        engine.generate("a", Sampling(**options))


@pytest.mark.parametrize(
    "prompts", ["", [], [[]], [[260]], [[1.5]], [None], "\ud800", [{"role": "boss", "content": "a"}]]
)
def test_bad_prompts_are_refused(engine, prompts):
    with pytest.raises(shoal.ShoalError):
        engine.generate(prompts)


def test_closing_fails_what_runs_and_leaves_no_thread(tiny):
    before = set(threading.enumerate())
    with shoal.Engine(tiny, threads=3, parallel=1) as engine:
        stream = engine.stream(["a"] * 50, ENDLESS)
    for use in (lambda: list(stream), lambda: engine.generate("a")):
        with pytest.raises(shoal.ShoalError, match="closed"):
            use()
    shoal.Engine(tiny)
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_threads_that_share_an_engine_get_their_serial_outputs(engine):
    def work(number):
        if random.Random(number).random() < 0.3:
            next(engine.stream("b", ENDLESS))
        return scores([engine.chat([{"role": "user", "content": "x" * number}], EXACT)])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(32))) == list(map(work, range(32)))
