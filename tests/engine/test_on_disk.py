"""A model that doesn't fit runs with experts in its files, and gives the bits that it gives in memory."""

import errno
import os
import shutil
from dataclasses import replace

import pytest

import shoal
from shoal.backends.contract import OnDisk
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints import tensor
from shoal.engine import disk_plan
from shoal.engine.plan import plan_load
from shoal.engine.scheduling.pacing import Pacer
from shoal.options import LoadOptions
from tests.models.support import load_published
from tests.support.adapters import write_adapter
from tests.support.commands import invoke
from tests.support.serving import serving
from tests.support.tiny_models.recorded import PUBLISHED, TOKENS, manifest, write_gguf, write_safetensors

FAMILIES = ["deepseek_v3", "gemma4_moe", "gpt_oss_mxfp4", "granite_moe_shared", "lfm2_moe", "nemotron_h_latent"]
OPTIONS = {"backend": "cpu", "ctx_size": 512, "kv_tokens": 1024, "parallel": 8}
PROMPTS = [TOKENS, [*TOKENS[:100], 5], [7], TOKENS[200:230]]
SAMPLING = shoal.Sampling(max_tokens=12, temperature=1, seed=1, ignore_eos=True, top_logprobs=3)


@pytest.fixture(autouse=True)
def _tiny_models_may_use_the_disk(monkeypatch):
    monkeypatch.setattr(disk_plan, "LEAST_EXPERTS", 2)
    monkeypatch.setattr(disk_plan, "step_bytes_per_token", lambda model: 1)
    monkeypatch.setattr(disk_plan, "disk_rate", lambda paths: 1e9)
    monkeypatch.setattr(disk_plan, "_processor_speed", lambda *_: (1e11, 1e10))


@pytest.fixture
def mixture(tmp_path):
    return write_gguf(tmp_path / "mixture.gguf", "qwen3_5_moe_text")


def plan(path, **options):
    return plan_load("m", ModelFiles(path), LoadOptions(**OPTIONS | options))


def too_little(path, share=0.5, **options):
    """A memory that has room for this share of what could stay on the disk."""
    whole = plan(path, **options)
    return int(whole.least_bytes_with_disk + share * (whole.least_bytes - whole.least_bytes_with_disk))


def answers(engine, sampling=SAMPLING):
    return [(each.tokens, each.logprobs) for each in engine.generate(PROMPTS, sampling)]


def in_memory(path, sampling=SAMPLING, **options):
    with shoal.Engine(path, **OPTIONS | options) as engine:
        return answers(engine, sampling)


def streaming_of(engine):
    return engine._runner._loop.replicas[0].executor.stage.streaming


@pytest.mark.parametrize(
    ("case", "layout"), [(case, layout) for case in FAMILIES for layout in [None, *manifest(case)["gguf"]][:2]]
)
def test_each_kind_of_mixture_gives_the_same_bits(case, layout, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", case, layout) if layout else write_safetensors(tmp_path, case)
    expected = in_memory(path)
    for share in (0, 0.7):
        with shoal.Engine(path, memory=too_little(path, share), **OPTIONS) as engine:
            assert answers(engine) == expected
            assert answers(engine) == expected  # again, from other slots
            assert 0 < streaming_of(engine).missed_experts <= streaming_of(engine).chosen_experts


def test_per_layer_embeddings_stay_in_the_file(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "gemma4_e2b")
    assert "of embeddings stays on the disk" in plan(path, memory=too_little(path)).describe_disk()
    with shoal.Engine(path, memory=too_little(path), **OPTIONS) as engine:
        assert streaming_of(engine) and answers(engine) == in_memory(path)


def test_an_adapter_and_a_draft_model_work_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    monkeypatch.setattr(Pacer, "verifying_seconds", lambda *_: 0.0)
    path = write_safetensors(tmp_path / "m", "qwen3_5_moe_text")
    adapter = write_adapter(tmp_path / "a", path, modules=r"^(?!mtp).*linear_attn\.out_proj$")
    options = {"adapters": {"a": adapter}, "draft": path}

    def adapted(engine):
        return [(each.tokens, each.logprobs) for each in engine.generate(PROMPTS, SAMPLING, adapter="a")]

    with shoal.Engine(path, adapters=options["adapters"], drafts=False, **OPTIONS) as engine:
        expected = adapted(engine)
        assert expected != answers(engine)
    with shoal.Engine(path, memory=too_little(path, **options), **OPTIONS | options) as engine:
        assert adapted(engine) == expected and streaming_of(engine).missed_experts


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_weights(path):
    other = path.with_suffix(".new")
    data = path.read_bytes()
    other.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
    shutil.copystat(path, other)
    other.replace(path)


@pytest.mark.parametrize(("damage", "words"), [(cut, "changed"), (replace_weights, "changed"), (os.unlink, "gone")])
def test_a_file_that_changes_in_use_fails_requests_by_name(mixture, damage, words):
    with shoal.Engine(mixture, memory=too_little(mixture, 0), **OPTIONS) as engine:
        answers(engine)
        damage(mixture)
        for _ in range(2):
            with pytest.raises(shoal.ShoalError, match=f"mixture.gguf has {words}"):
                answers(engine)


def test_a_read_error_fails_requests_by_name_and_the_next_get_the_right_answer(mixture, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with shoal.Engine(mixture, memory=too_little(mixture), **OPTIONS) as engine:
        with (
            monkeypatch.context() as patch,
            pytest.raises(shoal.ShoalError, match=r"mixture\.gguf \(Input/output error"),
        ):
            patch.setattr(tensor, "read_direct", fail)
            answers(engine)
        assert answers(engine) == in_memory(mixture)


def test_a_model_that_fits_uses_no_disk_and_any_other_stays_within_its_memory(mixture):
    whole = plan(mixture, drafts=False)
    assert whole.on_disk is None and plan(mixture, memory=whole.least_bytes).on_disk is None
    shares = []
    for share in (0, 0.3, 0.6, 0.9):
        capped = plan(mixture, memory=too_little(mixture, share), drafts=False)
        assert sum(capped.parts().values()) <= capped.options.memory + 256  # a step's bytes, at one for each token
        shares.append(capped.on_disk.expert_share)
    assert shares == sorted(set(shares))
    with pytest.raises(shoal.ShoalError, match=r"with experts on the disk, and .* is allowed; raise `memory`"):
        shoal.Engine(mixture, memory=whole.least_bytes_with_disk - 1, **OPTIONS)


def test_with_no_flag_other_programs_keep_some_memory(mixture):
    model, options = load_published(PUBLISHED / "gpt-oss-120b.json"), LoadOptions()
    large = replace(plan_load("m", ModelFiles(mixture), options), model=model).fitted(32 * 10**9)
    assert 27e9 < sum(large.parts().values()) <= 28e9 and large.parallel == 256


def test_show_says_what_stays_on_the_disk_and_a_slow_disk_is_refused(mixture, monkeypatch):
    flags = "--backend", "cpu", "--ctx-size", 512, "--kv-tokens", 1024, "--parallel", 8, "--memory", too_little(mixture)
    text = invoke("show", mixture, *flags).stdout
    assert "partly, with a context of 512" in text and "stays on the disk, which reads 1.0 GB/s" in text
    assert "tokens a second for one request" in text
    monkeypatch.setattr(disk_plan, "disk_rate", lambda paths: 1000)
    with pytest.raises(shoal.ShoalError, match=r"too slow to be of use: .* reads 0 MB/s; expect about 0\."):
        shoal.Engine(mixture, memory=too_little(mixture), **OPTIONS)


def test_a_servers_models_share_its_memory(mixture, tmp_path):
    other, memory = shutil.copy(mixture, tmp_path / "other.gguf"), too_little(mixture)
    with serving(mixture, other, memory=memory, **OPTIONS) as served:
        for name in ("mixture", "other"):
            served.post("/v1/completions", model=name, prompt="Hi", max_tokens=2).raise_for_status()
            assert [each["name"] for each in served.http.get("/api/ps").json()["models"]] == [name]


def test_steps_grow_until_they_hide_the_reading_and_most_when_no_one_waits(mixture):
    model = plan(mixture).model
    usual, paced = Pacer(model, 2), Pacer(model, 2, on_disk=OnDisk(0.3, True, 4096, sweep_seconds=2))
    for pacer in (usual, paced):
        pacer._token_seconds = 0.005
    assert usual.budget(1).cost < 50 and usual.budget(0).tokens == 256 and paced.budget(0).tokens == 4096
    assert paced.budget(1).cost == pytest.approx(600, abs=1)
    assert paced.budget(1, is_awaited=False).cost == pytest.approx(paced.budget(0).cost, abs=1) == 3200
