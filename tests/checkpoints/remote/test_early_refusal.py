"""A model that can't run is refused from its configuration and headers, before any weights are downloaded."""

import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import shoal
from shoal.backends import select
from shoal.checkpoints import gguf_file
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.remote import hub as cache
from shoal.cli.models import pull
from shoal.options import ComputeOptions
from tests.support.models import write_folder, write_gguf
from tests.support.serving import serving
from tests.support.tiny_models.families import FAMILIES, write_family, write_family_gguf

GREEDY = shoal.Sampling(temperature=0, max_tokens=8)


def downloaded_weights(hub):
    return [file for file, _ in hub.sent if file.endswith((".gguf", ".safetensors"))]


def check_refused(hub, words, **options):
    with pytest.raises(shoal.ShoalError, match=words):
        shoal.Engine("team/model", threads=1, **options)
    assert not downloaded_weights(hub)
    assert not cache.find_cached("team/model") and not cache.cached_models()


def add_gguf(hub, tmp_path, folder, **options):
    """In a subfolder, as repositories keep their split models."""
    (tmp_path / "files").mkdir()
    write_gguf(tmp_path / "files/m-Q8_0.gguf", folder, "Q8_0", **options)
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted((tmp_path / "files").iterdir())}
    hub.repositories["team/model"] = files
    return files


@pytest.fixture(params=["safetensors", "gguf"])
def published(request, hub, tiny, tmp_path):
    """Puts a model of several files on the hub, and gives its local path."""
    if request.param == "gguf":
        add_gguf(hub, tmp_path, tiny, parts_of=12)
        return tmp_path / "files"
    hub.add_folder("team/model", write_folder(tmp_path / "model", sharded=True))
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "rwkv7"}, "rwkv7"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"intermediate_size": 128}, "mlp"),
    ],
)
def test_an_architecture_a_setting_or_a_shape(hub, tiny, changes, words):
    hub.add_folder("team/model", tiny)
    files = hub.repositories["team/model"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | changes).encode()
    check_refused(hub, words)
    with pytest.raises(shoal.ShoalError, match=words):
        pull(["team/model"])
    assert not downloaded_weights(hub)


def test_an_unknown_tensor_and_a_missing_tokenizer(hub, tiny):
    hub.add_folder("team/model", tiny)
    files = hub.repositories["team/model"]
    del files["tokenizer.json"]
    check_refused(hub, "no tokenizer.json")
    extra = {"model.layers.0.novelty.weight": np.ones(4, np.float32)}
    files["model.safetensors"] = save(load_file(tiny / "model.safetensors") | extra)
    check_refused(hub, "novelty")


@pytest.mark.parametrize("option", [{"architecture": "rwkv7"}, {"pre": "superbpe"}])
def test_a_gguf_architecture_or_tokenizer(hub, tiny, tmp_path, option):
    add_gguf(hub, tmp_path, tiny, **option)
    check_refused(hub, *option.values())


def test_an_unknown_tensor_in_the_last_gguf_part(hub, tiny, tmp_path):
    files = add_gguf(hub, tmp_path, tiny, parts_of=12)
    files[max(files)] = files[max(files)].replace(b"output_norm.weight", b"output_nerm.weight")
    check_refused(hub, "output_norm")


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda data: data[:-100], "cut off"), (lambda data: data[:60], "cut off"), (lambda _: b"<html>" * 9, "is not a")],
)
def test_a_damaged_or_missing_file(hub, published, damage, words):
    files = hub.repositories["team/model"]
    last = max(name for name in files if name.endswith((".gguf", ".safetensors")))
    files[last] = damage(files[last])
    check_refused(hub, words)
    del files[last]
    check_refused(hub, f"lacks {last}")


def test_too_little_memory_stops_all_but_pull(hub, published, monkeypatch, caplog):
    monkeypatch.setattr("shoal._host.free_memory", lambda: 1 << 20)
    check_refused(hub, "team/model needs .* is free")
    with serving(allow_downloads=True) as served:
        assert "is free" in served.post("/completion", model="team/model", prompt="a").text
    assert not downloaded_weights(hub)
    pull(["team/model"])
    assert cache.find_cached("team/model") and "won't load on this machine alone" in caplog.text


def test_a_back_end_that_cant_run_it_is_refused_unless_auto_can_fall_back(hub, published, monkeypatch):
    class Accelerator(type(select.choose(ComputeOptions(backend="cpu")))):
        def requirements(self, model):
            return replace(super().requirements(model), refusal="this device can't run llama")

    monkeypatch.setattr(select, "choose", lambda _: Accelerator("cpu", "cpu", 1))
    check_refused(hub, "this device can't run llama")
    monkeypatch.setattr(select, "choose", lambda _: Accelerator("cpu", "cpu", 1, can_fall_back=True))
    shoal.Engine("team/model", threads=1).close()
    assert cache.find_cached("team/model")


@pytest.mark.parametrize("command", ["run", "serve", "batch"])
def test_each_command_refuses_in_one_line(hub, tiny, tmp_path, command):
    add_gguf(hub, tmp_path, tiny)
    (tmp_path / "in.txt").write_text("a\n")
    rest = {"run": ["a"], "serve": ["--port", "0"], "batch": ["in.txt", "-o", "out.jsonl"]}[command]
    arguments = [sys.executable, "-m", "shoal", command, "team/model", *rest, "--kv-tokens", str(10**9)]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("the input is read with")]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr
    assert "is free" in result.stderr and not downloaded_weights(hub)


def test_an_accepted_model_downloads_each_file_once_and_then_needs_no_hub(hub, published):
    with shoal.Engine("team/model", threads=1) as engine:
        tokens = engine.generate("a", GREEDY)[0].tokens
    weights = [name for name in hub.repositories["team/model"] if name.endswith((".gguf", ".safetensors"))]
    assert sorted(downloaded_weights(hub)) == sorted(weights)
    hub.repositories.clear()
    for model in ("team/model", published):
        with shoal.Engine(model, threads=1) as engine:
            assert engine.generate("a", GREEDY)[0].tokens == tokens


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_remote_safetensors_header_is_read_without_the_weights(hub, tiny, ignores_ranges):
    hub.add_folder("team/model", tiny)
    data = hub.repositories["team/model"]["model.safetensors"] = save({"a": np.zeros((1024, 4096), np.float32)})
    folder, hub.ignores_ranges = cache.resolve("team/model"), ignores_ranges
    tracemalloc.start()
    try:
        (tensor,) = open_checkpoint(folder, partial=True).tensors.values()
        assert tracemalloc.get_traced_memory()[1] < len(data) / 4
    finally:
        tracemalloc.stop()
    assert (tensor.format, tensor.shape, tensor.offset) == ("F32", (1024, 4096), len(data) - tensor.size)


@pytest.mark.parametrize("entry", [{"shape": ["x", 1 << 40]}, {"shape": 4}, {"data_offsets": [0.0, 0.0]}])
def test_a_remote_safetensors_header_with_wrong_types(hub, tiny, entry):
    hub.add_folder("team/model", tiny)
    header = json.dumps({"a": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]} | entry}).encode()
    hub.repositories["team/model"]["model.safetensors"] = len(header).to_bytes(8, "little") + header
    check_refused(hub, "is not a safetensors file")


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_remote_gguf_reads_as_the_file_does(hub, tmp_path, monkeypatch, ignores_ranges):
    monkeypatch.setattr(gguf_file, "_FIRST_REQUEST_BYTES", 16)  # so that requests end inside the vocabulary
    name = next(name for name in FAMILIES if FAMILIES[name].get("rope_scaling", {}).get("rope_type") == "llama3")
    path = write_family_gguf(tmp_path / "m.gguf", write_family(tmp_path / "model", name))
    hub.repositories["team/model"], hub.ignores_ranges = {"m.gguf": path.read_bytes()}, ignores_ranges
    local, remote = open_checkpoint(path), open_checkpoint(cache.resolve("team/model"), partial=True)
    assert remote.metadata == local.metadata
    assert [(t.name, t.format, t.shape, t.offset) for t in remote.tensors.values()] == [
        (t.name, t.format, t.shape, t.offset) for t in local.tensors.values()
    ]
    assert (remote.tensors["rope_freqs.weight"].dense() == local.tensors["rope_freqs.weight"].dense()).all()
    header = min(tensor.offset for tensor in local.tensors.values())
    assert sum(size for *_, size in hub.ranges) < 2.1 * header and not downloaded_weights(hub)
