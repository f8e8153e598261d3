import json
import logging
import random

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.checkpoints import blocks
from shoal.checkpoints.locate import open_checkpoint, served_name
from shoal.models.build import build_model
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.models import write_folder, write_gguf

GREEDY = shoal.Sampling(max_tokens=12, temperature=0, ignore_eos=True, logprobs=True)


def logprobs(model, **options):
    with shoal.Engine(model, **options) as engine:
        return engine.generate("Hello", GREEDY)[0].logprobs


def load_error(model, **options):
    with pytest.raises(shoal.ShoalError) as caught:
        shoal.Engine(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("source", blocks.FLOAT_FORMATS)
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_quantising_gives_ggufs_own_blocks(source, format):
    values = np.random.default_rng(0).normal(size=(64, 256)) * np.logspace(-7, 4, 64)[:, None]
    values[3] = 0
    rows = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[source]).view(np.uint8)
    ours = blocks.quantise(rows, source, format)
    theirs = gguf.quantize(blocks.dequantise(rows, source), gguf.GGMLQuantizationType[format])
    # Narrow floats make ties, which gguf rounds away from zero in Q8_0, and gives to the first value in Q4_0.
    differing = blocks.dequantise(ours, format) != blocks.dequantise(theirs, format)
    assert differing.mean() <= (0 if source == "F32" else 0.03)
    np.testing.assert_array_equal(ours, blocks.quantise(blocks.dequantise(rows, source).view(np.uint8), "F32", format))


def test_the_header_reads_as_ggufs_own_reader_reads_it(tiny, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tiny, "Q4_0")
    ours, theirs = open_checkpoint(path), gguf.GGUFReader(path)
    assert ours.metadata == {name: f.contents() for name, f in theirs.fields.items() if not name.startswith("GGUF.")}
    for tensor in theirs.tensors:
        assert ours.tensors[tensor.name].read(0, ours.tensors[tensor.name].rows).tobytes() == tensor.data.tobytes()


def test_a_split_gguf_answers_as_the_whole_one_does(tiny, tmp_path):
    expected = logprobs(write_gguf(tmp_path / "whole.gguf", tiny))
    write_gguf(tmp_path / "m.gguf", tiny, parts_of=8)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert (len(parts), served_name(parts[0])) == (3, "m")
    assert logprobs(parts[0]) == logprobs(parts[2]) == expected == logprobs(write_gguf(tmp_path / "again.gguf", tiny))
    parts[1].unlink()
    assert "m-00002-of-00003.gguf is missing" in load_error(parts[0])


def test_sharded_safetensors_answer_as_one_file_does(tiny, tmp_path):
    folder = write_folder(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert logprobs(folder) == logprobs(tiny)


@pytest.mark.parametrize(("quant", "formats"), [(None, "Q8_0 Q8_0"), ("q4_0", "Q4_0 Q8_0"), ("none", "BF16 BF16")])
def test_quant_decides_the_formats(tmp_path, quant, formats):
    model = build_model(open_checkpoint(write_folder(tmp_path, dtype=ml_dtypes.bfloat16)), quant)
    assert f"{model.layers[0].mlp.up.weight.format} {model.head.weight.format}" == formats


def test_a_format_with_no_kernel_loads_with_a_notice(tmp_path, caplog):
    path = write_gguf(
        tmp_path / "m.gguf", write_folder(tmp_path / "m", hidden_size=256, intermediate_size=256), "TQ2_0"
    )
    with caplog.at_level(logging.WARNING):
        assert len(logprobs(path)) == 12
    assert "TQ2_0 tensors become Q8_0" in caplog.text


def test_each_bad_file_gets_one_clear_line(tiny, tmp_path):
    good = write_gguf(tmp_path / "good.gguf", tiny).read_bytes()
    for data, words in [
        (good[:-100], "cut off"),
        (good[:300], "cut off"),
        (b"", "not a GGUF"),
        (b"<html>", "not a GGUF"),
    ]:
        (tmp_path / "bad.gguf").write_bytes(data)
        assert words in load_error(tmp_path / "bad.gguf")
    assert "'mamba'" in load_error(write_gguf(tmp_path / "other.gguf", tiny, architecture="mamba"))
    assert "'unheard-of'" in load_error(write_gguf(tmp_path / "pre.gguf", tiny, pre="unheard-of"))
    assert "`quant` applies to safetensors" in load_error(tmp_path / "good.gguf", quant="q4_0")
    assert "no file, folder or downloaded model" in load_error(tmp_path / "absent.gguf")
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        file = write_folder(tmp_path / "folder") / name
        file.write_bytes(file.read_bytes()[:-50])
        assert "again" in load_error(file.parent)
        file.unlink()
        assert name in load_error(file.parent)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2', which Shoal can't run; it supports llama"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 10**9}, "has no tensor"),
        ({"intermediate_size": 128}, "in shape"),
        ({"hidden_size": "64"}, "hidden_size"),
    ],
)
def test_a_config_that_would_change_the_mathematics_is_refused_by_name(tmp_path, change, words):
    config = write_folder(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert words in load_error(tmp_path)


def test_a_damaged_header_never_raises_anything_but_shoal_errors(tiny, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tiny, "Q4_0")
    good, rng, refused = path.read_bytes(), random.Random(0), 0
    header = min(tensor.offset for tensor in open_checkpoint(path).tensors.values())
    for _ in range(400):
        data = bytearray(good)
        data[rng.randrange(rng.choice([600, header]))] = rng.choice([0, 1, 9, 127, 255])
        path.write_bytes(data)
        try:
            checkpoint = open_checkpoint(path)
            build_model(checkpoint), read_vocabulary(checkpoint)
        except shoal.ShoalError:
            refused += 1
    assert refused > 100


def test_a_model_too_large_for_memory_is_refused_with_both_sizes(tiny, monkeypatch):
    monkeypatch.setattr("shoal._host.free_memory", lambda: 50_000_000)
    assert "and 50 MB is free" in load_error(tiny)
