"""Gemma 3, Idefics3 and LLaVA with pictures of several shapes, from safetensors and from GGUF with an mmproj file."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import shoal
from shoal.backends import select
from shoal.catalog.downloads import ModelFiles
from shoal.engine.plan import plan_load
from shoal.options import LoadOptions
from tests.support.expected import FAMILIES
from tests.support.models import CHATML
from tests.support.pictures import draw, question
from tests.support.tiny_models.families import save
from tests.support.tiny_models.fixed_towers import drawn, rename_token, write_tower_gguf, write_tower_model

RECORDED = json.loads((Path(__file__).parents[2] / "expected/fixed-towers.json").read_text())
SCORED = shoal.Sampling(max_tokens=4, temperature=0, logprobs=True, ignore_eos=True)


def scores(path, pictures, **options):
    with shoal.Engine(path, quant="none", **options) as engine:
        result = engine.chat(question("Well?", *pictures), shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    return [each.token for each in result.prompt_logprobs], np.array([each.logprob for each in result.prompt_logprobs])


def check(path, kind, **options):
    tokens, logprobs = scores(path, drawn(), **options)
    assert tokens == RECORDED[kind]["tokens"][1:]
    np.testing.assert_allclose(logprobs, RECORDED[kind]["logprobs"], atol=0.02)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_tower_model(tmp_path_factory.mktemp("gemma"), "gemma3")


@pytest.mark.parametrize("backend", ["cpu", "torch", "mlx"])
def test_gemma_3_gives_transformers_tokens_and_logprobs(gemma, backend):
    if backend not in select.installed_backends():
        pytest.skip(f"needs the {backend} extra")
    check(gemma, "gemma3", backend=backend, device="cpu")


@pytest.mark.parametrize(("kind", "swapped"), [("gemma3", False), ("gemma3", True), ("idefics3", False)])
def test_gguf_files_give_transformers_tokens_and_logprobs(kind, swapped, tmp_path):
    check(write_tower_gguf(tmp_path / "gguf", write_tower_model(tmp_path, kind), swapped=swapped), kind)


def test_gemma_3_as_transformers_5_names_it_and_as_mlx_keeps_its_patches(tmp_path):
    folder = write_tower_model(tmp_path, "gemma3")
    stored = load_file(folder / "model.safetensors").items()
    tensors = {key: np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if x.ndim == 4 else x for key, x in stored}
    names = {key: "model." + key.replace("model.model.", "model.").replace("vision_model.", "") for key in tensors}
    save(folder, {names[key]: x for key, x in tensors.items()})
    check(folder, "gemma3")


def test_gemma_3_reads_pictures_where_its_gguf_vocabulary_lacks_their_token(tmp_path):
    rename_token(write_tower_model(tmp_path, "gemma3"), "<image_soft_token>", "<unused>")
    tokens, logprobs = scores(write_tower_gguf(tmp_path / "gguf", tmp_path), drawn())
    is_text = np.array(RECORDED["gemma3"]["tokens"][1:]) != 263
    assert tokens.count(260) == 3 * 36
    np.testing.assert_allclose(logprobs[is_text], np.array(RECORDED["gemma3"]["logprobs"])[is_text], atol=0.02)


def test_llava_s_gguf_files_give_transformers_logprobs_and_work_with_a_template_for_text_alone(tmp_path):
    rename_token(write_tower_model(tmp_path, "llava"), "<s>", "<unk>")
    path, pictures = write_tower_gguf(tmp_path / "gguf", tmp_path, "llava"), [draw("page"), draw("squares")]
    template = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"].replace("<s>", "<unk>")
    np.testing.assert_allclose(scores(path, pictures, chat_template=template)[1], FAMILIES["llava clip"], atol=0.02)
    tokens, _ = scores(path, pictures, chat_template=CHATML)
    assert tokens[:84] == [*b"user\n", *[*[258] * 36, 10] * 2, *b"Well?"]


def test_gemma_3_gives_the_same_bits_in_small_steps_in_a_batch_and_from_the_cache(gemma, monkeypatch):
    chats = [question(text, *drawn()) for text in ("Well?", "Well!", "And what else is in them?")]
    with shoal.Engine(gemma, threads=1, parallel=1) as engine:
        alone = [engine.generate(chat, SCORED)[0] for chat in reversed(chats)][::-1]
    monkeypatch.setattr("shoal.engine.scheduling.pacing.max_prompt_tokens", lambda spec: 7)
    with shoal.Engine(gemma, threads=2) as engine:
        together = engine.generate(chats, SCORED)
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    assert together[1].usage.cached_tokens == 128  # which is inside the third picture


def check_text_alone(path, reason, **options):
    with shoal.Engine(path, threads=1, **options) as engine:
        assert len(engine.generate("a", SCORED)[0].tokens) == 4
        with pytest.raises(shoal.ShoalError, match=f"reads no pictures, since .*{reason}"):
            engine.chat(question("Well?", draw("page")), SCORED)


def test_gemma_3_runs_as_text_without_its_picture_settings(tmp_path):
    (write_tower_model(tmp_path, "gemma3") / "preprocessor_config.json").unlink()
    check_text_alone(tmp_path, "preprocessor_config.json")


def test_gemma_3_runs_as_text_on_openvino(gemma):
    if "openvino" not in select.installed_backends():
        pytest.skip("needs the openvino extra")
    check_text_alone(gemma, "bidirectional attention.*`backend='cpu'`", backend="openvino", device="CPU")


def test_gemma_3_runs_as_text_where_its_tower_does_not_fit(gemma, monkeypatch):
    with_tower = plan_load("gemma", ModelFiles(gemma), LoadOptions()).least_bytes
    monkeypatch.setattr("shoal._host.free_memory", lambda: with_tower - 1)
    check_text_alone(gemma, "no memory for its vision tower")
