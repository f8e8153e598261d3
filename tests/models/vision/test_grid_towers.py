"""The towers that read a picture of any shape, against what transformers gave for the same tiny models."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.backends import select
from shoal.backends.contract import CacheGroup, CacheLayout
from shoal.backends.reference import ReferenceStage
from shoal.backends.tower import VisionTower
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine import pictures as image_encoder
from shoal.models.build import build_model
from shoal.options import ComputeOptions
from shoal.text.picture import Picture
from tests.models.support import load_published
from tests.support.pictures import encoded, question
from tests.support.scoring import load
from tests.support.tiny_models.grid_towers import CASES, SHAPES, manifest, noise, write_ggufs, write_model
from tests.support.tiny_models.recorded import PUBLISHED

SCORED = shoal.Sampling(max_tokens=8, temperature=0, logprobs=True, ignore_eos=True)
FAMILIES = ["qwen3_5", "ministral3", "gemma4_e2b"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda case: write_model(tmp_path_factory.mktemp(case), case))


def diagonal(tower, spec, *, is_normed=False):
    """One value of each row that the pictures give, as the manifests have them, perhaps after the text model's norm."""
    rows = []

    def encode(size):
        *_, pixels = Picture.read(encoded(noise(size)), spec, "picture").tiles()
        rows.extend((yield from tower.encode(pixels)))

    for size in SHAPES:
        list(encode(size))
    rows = [row / np.sqrt(np.mean(row * row) + 1e-5) for row in rows] if is_normed else rows
    return [row[index % 64] for index, row in enumerate(rows)]


def assert_rows_match(model, case, **changes):
    """On the reference back end, in float32."""
    spec, tower = replace(model.spec.pictures, **changes), model.vision
    layers = range(tower.spec.layers)
    layout = CacheLayout(16, (CacheGroup(tuple(layers), None, 64),))
    stages = [ReferenceStage(tower.ending_with(index), range(index, index + 1), layout) for index in layers]
    found = diagonal(VisionTower(stages, tower, spec), spec, is_normed=case == "muse_glimmer")
    np.testing.assert_allclose(found, manifest(case)["diagonal"], atol=3e-4)


def assert_logprobs_match(path, case, median, largest, **options):
    with shoal.Engine(path, **{"quant": "none"} | options) as engine:
        chat = question("Well?", *map(noise, SHAPES))
        scores = engine.chat(chat, shoal.Sampling(max_tokens=0, prompt_logprobs=True)).prompt_logprobs
    errors = np.abs(np.subtract([each.logprob for each in scores], manifest(case)["logprobs"]))
    assert np.median(errors) < median
    assert (
        np.quantile(errors, 0.97 if case.endswith(("moe", "exp")) else 1) < largest
    )  # rounding can tip a router's near tie


@pytest.mark.parametrize("case", CASES)
def test_a_tower_gives_transformers_rows_for_pictures_of_several_shapes(folder, case):
    assert_rows_match(load(folder(case)), case)


@pytest.mark.parametrize("case", CASES)
def test_a_model_gives_transformers_logprobs_with_pictures_of_several_shapes(folder, case):
    assert_logprobs_match(folder(case), case, 0.002, 0.02)


@pytest.mark.parametrize("case", FAMILIES)
def test_a_tower_with_eight_bit_weights_stays_close_whatever_the_threads(folder, case):
    model, found = build_model(open_checkpoint(folder(case)), "q8_0"), []
    for threads in (1, 2):
        with closing(select.choose(ComputeOptions(backend="cpu", threads=threads)).open_tower(model)) as tower:
            found.append(diagonal(tower, model.spec.pictures))
    expected = manifest(case)["diagonal"]
    assert found[0] == found[1]
    assert np.linalg.norm(np.subtract(found[0], expected)) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *((backend, case) for backend in ("mlx", "torch") for case in [*FAMILIES, "qwen3_vl", "muse_glimmer"]),
        ("openvino", "ministral3"),
        ("openvino", "qwen2_5_vl"),
    ],
)
def test_other_back_ends_give_transformers_logprobs(folder, backend, case):
    if backend not in select.installed_backends():
        pytest.skip(f"needs the {backend} extra")
    threads = 1 if backend == "torch" else None
    assert_logprobs_match(folder(case), case, 0.01, 0.1, backend=backend, device="cpu", threads=threads)


@pytest.mark.parametrize("case", CASES)
def test_an_mmproj_file_gives_what_the_safetensors_give(folder, case, tmp_path):
    original, model = load(folder(case)), load(write_ggufs(tmp_path, folder(case), case))
    assert model.spec.vision_refusal is None
    wanted = original.spec.pictures
    limits = {key: getattr(wanted, key) for key in ("min_rows", "max_rows", "low_detail_rows")}  # in no mmproj file
    if case == "qwen2_5_vl":  # nor is a window's size
        model = replace(model, vision=replace(model.vision, windows=replace(model.vision.windows, side=6)))
    assert_rows_match(model, case, **limits)
    assert model.spec.pictures.mean == pytest.approx(wanted.mean)
    assert replace(model.spec.pictures, mean=wanted.mean, deviation=wanted.deviation, **limits) == wanted
    assert bool(model.spec.unsplit_tokens) == bool(original.spec.unsplit_tokens) == (case == "gemma4_moe")
    axes = [
        [layer.heads.rope.axes for layer in each.layers if layer.heads and layer.heads.rope]
        for each in (model, original)
    ]
    assert axes[0] == axes[1]


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3-VL-30B-A3B", "Qwen2.5-VL-7B", "Muse-Glimmer-30B"])
def test_a_published_tower_loads_with_no_weight_read(tmp_path, name):
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": size}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    model = load_published(PUBLISHED / f"{name}.json", "q8_0", folder=tmp_path)
    assert model.spec.vision_refusal is None
    assert model.spec.pictures.max_rows == 1024


def test_a_kernel_with_its_colours_last_is_read_as_mlx_wrote_it(tmp_path):
    path = write_model(tmp_path, "qwen3_5") / "model.safetensors"
    tensors = {name.replace("model.visual.", "vision_tower."): each for name, each in load_file(path).items()}
    name = "vision_tower.patch_embed.proj.weight"
    save_file(tensors | {name: tensors[name].transpose(0, 2, 3, 4, 1).copy()}, path)
    assert_rows_match(load(tmp_path), "qwen3_5")


@pytest.mark.parametrize(
    ("case", "change", "reason"),
    [
        ("qwen3_5", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ("qwen3_5", {"num_position_embeddings": 35}, "a square number"),
        ("ministral3", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("gemma4_e2b", {"use_clipped_linears": False}, "unexpected tensor"),
        ("gemma4_e2b", {"pooling_kernel_size": 100}, "patches"),
    ],
)
def test_a_tower_that_cannot_run_leaves_the_text_model_and_says_why(tmp_path, case, change, reason):
    config = manifest(case)["config"]
    changed = config | {"vision_config": config["vision_config"] | change}
    (write_model(tmp_path, case) / "config.json").write_text(json.dumps(changed))
    model = load(tmp_path)
    assert model.vision is None and reason in model.spec.vision_refusal


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4_moe", "qwen3_vl", "qwen4_exp"])
def test_answers_keep_their_bits_through_batching_cache_hits_preemption_and_drafts(folder, case, monkeypatch):
    monkeypatch.setattr(image_encoder, "_CACHE_BYTES", 0)
    sampling = replace(SCORED, max_tokens=200, logit_bias={97: 7, 98: 7})  # repetitive, so that drafts are made
    chats = [question("ab" * 20, noise(SHAPES[0]), noise(SHAPES[n % 3 + 1], n % 4)) for n in range(4)]
    with shoal.Engine(folder(case), threads=1, parallel=1, drafts=False) as engine:
        fresh = replace(sampling, prompt_logprobs=True)  # which reads no cache
        alone = [engine.chat(chat, fresh).logprobs for chat in chats]
    with shoal.Engine(folder(case), threads=2, kv_tokens=512, ctx_size=512) as engine:
        results = engine.generate(chats, sampling)
        assert engine._runner.stats.preemptions > 0
    assert [result.logprobs for result in results] == alone
    assert any(result.usage.cached_tokens for result in results)


def test_decoding_after_pictures_agrees_with_reading_the_same_tokens_as_a_prompt(folder):
    """The prompt's positions are checked against transformers above. Later ones must go on from them."""
    chat, letters = question("Well?", *map(noise, SHAPES[:2])), dict.fromkeys(range(97, 100), 100)
    with shoal.Engine(folder("qwen3_5")) as engine:
        reply = engine.chat(chat, replace(SCORED, max_tokens=40, logit_bias=letters))
        history = [*chat, {"role": "assistant", "content": reply.text}, {"role": "user", "content": "So?"}]
        scores = engine.chat(history, shoal.Sampling(max_tokens=0, prompt_logprobs=True)).prompt_logprobs
    again = scores[reply.usage.prompt_tokens - 1 :][:40]
    assert [each.logprob for each in again] == [each.logprob for each in reply.logprobs]


@pytest.mark.parametrize("case", FAMILIES)
def test_a_picture_is_encoded_again_only_once_its_pages_are_gone(folder, case, monkeypatch):
    monkeypatch.setattr(image_encoder, "_CACHE_BYTES", 0)
    passes, encode = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, pixels: passes.append(pixels.shape) or encode(self, pixels))
    first = question("What is in this picture, if anything?", noise(SHAPES[0]))
    second = [*first, {"role": "assistant", "content": "Noise."}, *question("And this?", noise(SHAPES[1]))]
    with shoal.Engine(folder(case), kv_tokens=512, ctx_size=512) as engine:
        before = engine.chat(first, SCORED)
        engine.chat(second, SCORED)
        assert len(passes) == len(set(passes)) == 2
        engine.generate("x" * 500, SCORED)
        assert engine.chat(first, SCORED).logprobs == before.logprobs
    assert passes[2:] == passes[:1]


def test_a_gguf_model_takes_a_large_picture_at_its_limit_and_a_quarter_of_that_in_low_detail(folder, tmp_path):
    with shoal.Engine(write_ggufs(tmp_path, folder("gemma4_moe"), "gemma4_moe")) as engine:
        chats = [question("Well?", noise((700, 400)), detail=detail) for detail in ("auto", "low")]
        usual, low = engine.generate(chats, SCORED)
    assert usual.usage.prompt_tokens - low.usage.prompt_tokens == 22 * 12 - 11 * 6
    assert low.usage.cached_tokens == 0
