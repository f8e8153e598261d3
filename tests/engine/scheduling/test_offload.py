"""The disk tier, through a model's runner: a hit has the bits of a cold run, and anything wrong is a miss."""

import errno
import os
import random
import shutil
import threading
from contextlib import closing

import pytest

import shoal
from shoal.backends import select
from shoal.backends.disk.folder import CacheFolder
from shoal.backends.disk.salt import SaltMaker
from shoal.backends.disk.store import EntryStore
from shoal.backends.runtime import Capabilities
from shoal.backends.tower import VisionTower
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints.tensor import FileTensor
from shoal.engine.plan import plan_load
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.options import LoadOptions
from tests.support.disk_cache import OPTIONS, SAMPLING, prompt, run
from tests.support.models import write_folder
from tests.support.pictures import question
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.grid_towers import SHAPES, noise, write_model
from tests.support.tiny_models.recorded import write_safetensors


def started(model, **options):
    return closing(Runner.local(model, OPTIONS.replace(**options)))


def once(model, tokens, **options):
    with started(model, **options) as runner:
        return run(runner, tokens)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("offload") / "plain")


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_moe_text",
        "gemma4_e2b",
        pytest.param("glm4_moe_lite", marks=pytest.mark.slow),
        pytest.param("nemotron_h_moe", marks=pytest.mark.slow),
    ],
)
def test_after_a_restart_a_prompt_and_its_next_turn_hit_with_the_same_bits(family, prompt_cache, tmp_path):
    model, kv_type = write_safetensors(tmp_path, family), "q8_0" if family == "gemma4_e2b" else "f16"
    cold, cached = once(model, prompt(0), kv_type=kv_type)
    turn = [*prompt(0), *cold[0], *prompt(1, 30)]
    assert cached == 0
    with started(model, kv_type=kv_type) as runner:
        assert run(runner, prompt(0)) == (cold, 592)
        wait_until(lambda: runner.stats.disk_hit_tokens == 592)
    with started(model, kv_type=kv_type) as runner:
        warm = run(runner, turn)
        assert warm == (run(runner, turn, uses_cache=False)[0], 608)


def test_an_evicted_prompt_comes_back_for_several_requests_at_once(plain, prompt_cache):
    with started(plain, kv_tokens=768) as runner:
        cold = []
        for seed in range(3):  # a tiny model can outrun the disk, and evict a page before it is saved
            cold.append(run(runner, prompt(seed))[0])
            disk = runner._loop.replicas[0].executor.disk
            wait_until(lambda disk=disk, seed=seed: len(disk._store._locations) == (seed + 1) * (619 // 16))
        handles = [runner.submit(GenerateRequest([prompt(seed % 3)], SAMPLING, streamed=False)) for seed in range(6)]
        results = [join(each.mailbox.take())[0] for each in handles]
    assert [(each.tokens, each.logprobs) for each in results] == cold * 2
    assert [each.usage.cached_tokens for each in results] == [592] * 6


def test_short_prompts_uncached_requests_and_background_work_write_nothing(plain, prompt_cache):
    with started(plain) as runner:
        run(runner, prompt(0, 511))
        run(runner, prompt(1), uses_cache=False)
        run(runner, prompt(2), priority=1)
    assert not list(prompt_cache.glob("*.kv"))


def test_keys_follow_the_weights_and_settings_and_not_the_path(plain, prompt_cache, tmp_path):
    cold, _ = once(plain, prompt(0))
    copy = shutil.copytree(plain, tmp_path / "copy")
    assert once(copy, prompt(0)) == (cold, 592)
    assert once(copy, prompt(0), kv_type="q8_0")[1] == once(copy, prompt(0), quant="none")[1] == 0
    weights = next(copy.glob("*.safetensors"))
    before, data = weights.stat(), bytearray(weights.read_bytes())
    data[-4] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert once(copy, prompt(0))[1] == 0
    config = copy / "config.json"
    config.write_text(config.read_text().rstrip().removesuffix("}") + ', "rms_norm_eps": 0.01}')
    assert once(copy, prompt(0))[1] == 0


def test_a_first_load_reads_no_more_for_the_disk_cache(plain, prompt_cache, monkeypatch):
    sizes, read = [], FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda *own: sizes.append((rows := read(*own)).size) or rows)
    once(plain, prompt(0), disk_cache=0)
    without, sizes[:] = sum(sizes), []
    once(plain, prompt(0))
    assert list(prompt_cache.glob("*.digest")) and sum(sizes) == without


def test_weights_that_a_load_did_not_read_are_in_the_salt_too(plain, tmp_path):
    def salt(folder):
        model = plan_load("m", ModelFiles.find(folder), LoadOptions()).model
        salts = SaltMaker(model, CacheFolder(tmp_path / "cache", 100_000))
        with salts.hashing_reads():
            model.embedding.read(1, 3)
        return salts.salt("cpu"), next(model.embedding.file_tensors())

    original, table = salt(plain)
    assert salt(shutil.copytree(plain, tmp_path / "same"))[0] == original
    for row in (0, 1, table.rows - 1):
        weights = shutil.copytree(plain, tmp_path / str(row)) / table.path.name
        data = bytearray(weights.read_bytes())
        data[table.offset + row * table.size // table.rows] ^= 1
        weights.write_bytes(data)
        assert salt(weights.parent)[0] not in (original, None)


def test_damage_is_a_miss_and_is_mended(plain, prompt_cache):
    cold, _ = once(plain, prompt(0))
    for path in prompt_cache.glob("*.kv"):
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data)
    answer, cached = once(plain, prompt(0))
    assert answer == cold and cached < 592
    once(plain, prompt(0))  # damage past the first was not met before
    once(plain, prompt(0))
    assert once(plain, prompt(0)) == (cold, 592)


def test_a_full_disk_is_logged_once_and_changes_no_answer(plain, prompt_cache, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(CacheFolder, "write", full)
    monkeypatch.setattr("shoal.backends.disk.tier._RETRY_SECONDS", 0)
    with started(plain) as runner:
        assert run(runner, prompt(0))[0] == run(runner, prompt(0), uses_cache=False)[0]
        run(runner, prompt(1))
    assert caplog.text.count("No space left on device") == 1


def test_a_hung_disk_holds_up_only_the_request_that_reads_it(plain, prompt_cache, monkeypatch):
    cold, _ = once(plain, prompt(0))
    reading, free, read = threading.Event(), threading.Event(), EntryStore.read
    monkeypatch.setattr(EntryStore, "read", lambda *given: reading.set() or (free.wait() and read(*given)))
    monkeypatch.setattr(EntryStore, "write", lambda *_: free.wait())
    with started(plain, kv_tokens=768) as runner:
        try:
            cancelled = runner.submit(GenerateRequest([prompt(0)], SAMPLING, streamed=False))
            assert reading.wait(60)
            assert [len(run(runner, prompt(seed))[0][0]) for seed in (1, 2, 3)] == [20] * 3
            cancelled.cancel()
        finally:
            free.set()
        assert run(runner, prompt(0)) == (cold, 592)


def test_two_models_share_a_folder_under_its_cap_and_keep_a_long_prompts_start(plain, prompt_cache):
    once(plain, prompt(9))
    cap = sum(path.stat().st_size for path in prompt_cache.iterdir())  # too small for the whole of one prompt
    with started(plain, disk_cache=cap) as first, started(plain, disk_cache=cap) as second:
        cold, _ = run(first, prompt(0))
        first.close()
        second.loaded.result()
        store = second._loop.replicas[0].executor.disk._store
        wait_until(lambda: store._files.keys() == {path.name for path in prompt_cache.glob("*.kv")})
        answer, cached = run(second, prompt(0))
    assert answer == cold and 400 < cached < 592
    assert sum(path.stat().st_size for path in prompt_cache.iterdir()) <= cap


def test_another_back_end_skips_the_default_and_refuses_a_size(tiny, monkeypatch):
    def disk_bytes(size):
        return plan_load("tiny", ModelFiles(tiny), LoadOptions(disk_cache=size)).disk_cache_bytes

    assert disk_bytes("auto") == 4 * 10**9
    monkeypatch.setattr(type(select.choose(LoadOptions())), "capabilities", Capabilities())
    assert disk_bytes("auto") == disk_bytes(0) == 0
    with pytest.raises(shoal.ShoalError, match="back end has no disk cache"):
        disk_bytes(10**9)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_e2b", "glm4_moe_lite", "nemotron_h_moe"])
def test_small_pools_small_caps_cancels_and_deleted_files_change_no_bit(family, prompt_cache, tmp_path):
    model, rng, hits = write_safetensors(tmp_path, family), random.Random(family), 0
    prompts = [[*prompt(seed % 2, rng.randint(300, 520)), *prompt(seed + 2, 220)] for seed in range(5)]
    with started(model, disk_cache=0) as runner:
        expected = [run(runner, each, uses_cache=False)[0] for each in prompts]
    for cap in (10**8, 10**8, 10**6, 10**5, 10**8):
        with started(model, disk_cache=cap, kv_tokens=rng.choice([768, 1600]), parallel=rng.choice([1, 3])) as runner:
            chosen = rng.choices(range(len(prompts)), k=10)
            requests = [
                GenerateRequest([prompts[i]], SAMPLING, streamed=False, priority=-rng.randrange(2)) for i in chosen
            ]
            for index, handle in zip(chosen, [*map(runner.submit, requests)], strict=True):
                if rng.random() < 0.2:
                    handle.cancel()
                    for path in sorted(prompt_cache.glob("*.kv"))[:1]:
                        path.unlink(missing_ok=True)
                    continue
                (result,) = join(handle.mailbox.take())
                assert (result.tokens, result.logprobs) == expected[index]
            hits += runner.stats.disk_hit_tokens
            assert not runner.ended and not runner.stats.failed_steps
    assert hits


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_moe"])
def test_a_saved_picture_is_not_encoded_again_and_another_misses(family, prompt_cache, tmp_path, monkeypatch):
    model, passes, encode = write_model(tmp_path / "model", family), [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, pixels: passes.append(1) or encode(self, pixels))

    def ask(seed):
        messages = question("What is it? " * 45, noise(SHAPES[0], seed))
        with serving(model, ctx_size=1024, threads=1, disk_cache=10**8) as server:
            body = {"max_tokens": 4, "temperature": 0, "logprobs": True}
            reply = server.post("/v1/chat/completions", messages=messages, **body).json()
        return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"], len(passes)

    cold, warm, other = ask(0), ask(0), ask(1)
    assert warm[0] == cold[0] and warm[1] > 512 and other[1] == 0
    assert (cold[2], warm[2], other[2]) == (1, 1, 2)
