"""What real repositories hold. The quirks of tokenizers, templates and weight formats are tested beside their code."""

import json

import numpy as np
import pytest

import shoal
from shoal.checkpoints.locate import locate, open_checkpoint
from shoal.checkpoints.remote import hub as cache
from tests.support.models import write_folder, write_gguf
from tests.support.tiny_models.ollama_store import rewritten

COMPANIONS = ("mmproj-Q8_0", "mtp-Q8_0", "imatrix_unsloth", "m.imatrix", "m-imatrix", "._m-Q8_0")


def answer(model):
    with shoal.Engine(model, threads=1) as engine:
        return engine.generate("abc", shoal.Sampling(temperature=0, max_tokens=8, logprobs=True))[0].logprobs


@pytest.mark.parametrize("name", ["a-long-name-Q8_0", "a-MTP-Q8_0", "a-Q8_0-imatrix"])
def test_towers_prediction_heads_and_importance_matrices_are_not_the_model(hub, tiny, tmp_path, name):
    (folder := tmp_path / "files").mkdir()
    model = write_gguf(folder / f"{name}.gguf", tiny, "Q8_0")
    for companion in COMPANIONS:
        (folder / f"{companion}.gguf").write_bytes(b"GGUF")
    assert open_checkpoint(folder).path == model
    hub.add_folder("team/m", folder)
    assert [path.name for path in cache.resolve_all("team/m").values()] == [locate("team/m").name] == [model.name]
    assert set(dict(hub.sent)) == {model.name, "mmproj-Q8_0.gguf"}


def test_fused_queries_keys_and_values_answer_as_separate_ones_do(tiny, tmp_path):
    def fused(tensors):
        for layer in range(2):
            parts = [tensors.pop(f"blk.{layer}.attn_{each}.weight") for each in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts)
        return tensors

    separate = write_gguf(tmp_path / "separate.gguf", tiny)
    assert answer(rewritten(separate, tmp_path / "fused.gguf", tensors=fused)) == answer(separate)


def test_an_index_of_shards_that_are_not_there_is_passed_over(hub, tiny, tmp_path):
    folder = write_folder(tmp_path / "model", sharded=True)
    for number, path in enumerate(sorted(folder.glob("*.safetensors")), 1):
        path.rename(folder / f"model-{number:05}-of-00004.safetensors")
    stale = {f"tensor{number}": f"model-{number:05}-of-00009.safetensors" for number in range(1, 10)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": stale}))
    hub.add_folder("team/model", folder)
    assert answer("team/model") == answer(folder) == answer(tiny)
    cache.listings.clear()  # as in a later process
    snapshot = cache.find_cached("team/model")
    (snapshot / "model-00002-of-00004.safetensors").unlink()
    assert not cache.find_cached("team/model")


def test_an_index_beside_a_single_file_is_passed_over(hub, tiny):
    hub.add_folder("team/model", tiny)
    hub.repositories["team/model"]["model.safetensors.index.json"] = b'{"weight_map": {"a": "absent.safetensors"}}'
    assert answer("team/model") == answer(tiny)
