"""A GGUF model's mmproj file is found, downloaded and deleted with it, and one that doesn't suit does no harm."""

from pathlib import Path

import pytest

import shoal
from shoal.catalog.listing import downloaded_cards
from shoal.checkpoints import gguf_file
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.remote import hub as cache
from shoal.cli.models import pull
from shoal.jobs.job import changed_keys, model_identity
from shoal.models.build import build_model
from shoal.options import LoadOptions
from tests.support.pictures import draw, question
from tests.support.tiny_models.fixed_towers import write_mmproj, write_tower_gguf, write_tower_model

GREEDY = shoal.Sampling(temperature=0, max_tokens=4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_tower_model(tmp_path_factory.mktemp(kind), kind) for kind in ("gemma3", "idefics3", "llava")}


def spec_of(path):
    return build_model(open_checkpoint(path)).spec


@pytest.mark.parametrize(
    ("model", "files", "ranked"),
    [
        ("a-4b-UD-Q2_K_XL", "mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F16 mmproj-BF16 mmproj-F32"),
        ("a-Q4_0", "mmproj-a-f16 mmproj-a-Q8_0 mmproj-model-f16", "mmproj-a-Q8_0 mmproj-a-f16 mmproj-model-f16"),
        ("a-4b.Q4_0", "a-4b.mmproj-f16 a-12b.Q4_0 a-12b.mmproj-Q8_0", "a-4b.mmproj-f16"),
        ("a-4b-Q4_0", "a-4b-tuned-Q4_0 mmproj-a-4b-tuned-f16", ""),
        (
            "a-4b-tuned-Q4_0",
            "a-4b-Q4_0 mmproj-a-4b-Q8_0 mmproj-a-4b-tuned-f16",
            "mmproj-a-4b-tuned-f16 mmproj-a-4b-Q8_0",
        ),
        ("google_a-4b-Q4_0", "google_b-Q4_0 mmproj-google_b-f16 mmproj-google_a-4b-f16", "mmproj-google_a-4b-f16"),
        ("renamed", "mmproj-a-f16 ._mmproj-a-f16 mtp-a", "mmproj-a-f16"),
        ("Q8_0/a-Q8_0-00001-of-00002", "mmproj-F16 BF16/mmproj-BF16", "mmproj-F16"),
        ("mine/a-Q8_0", "mmproj-F16", ""),
    ],
)
def test_candidates_are_ranked_by_name_and_precision(model, files, ranked):
    def paths(names):
        return tuple(Path(f"models/{name}.gguf") for name in names.split())

    assert gguf_file.rank_mmproj(paths(model)[0], paths(f"{model} {files}")) == paths(ranked)


def test_the_first_file_that_suits_is_taken(folders, tmp_path):
    path = write_tower_gguf(tmp_path, folders["gemma3"])
    write_mmproj(tmp_path / "mmproj-m-Q8_0.gguf", folders["idefics3"])
    (tmp_path / "mmproj-m-F16.gguf").write_bytes(b"GGUF")
    assert spec_of(path).pictures and spec_of(tmp_path).pictures and not spec_of(path).vision_refusal


@pytest.mark.parametrize(
    ("text", "tower", "changes", "reason"),
    [
        ("idefics3", "gemma3", {}, "it is for a gemma3 model"),
        ("llava", "idefics3", {}, "with the token <image>"),
        ("llava", "llava", {}, "not named as a LLaVA"),
        ("gemma3", "gemma3", {"clip.projector_type": "lfm2"}, "its projector is 'lfm2'"),
        ("gemma3", "gemma3", {"clip.vision.embedding_length": 96}, "in shape"),
        ("gemma3", "gemma3", {"clip.vision.block_count": 1}, "unexpected tensor"),
        ("gemma3", "gemma3", {"clip.vision.projector.scale_factor": 5}, "a divisor of 12"),
        ("gemma3", "gemma3", {"clip.vision.image_std": None}, "image_std"),
        ("idefics3", "llava", {"clip.vision.image_grid_pinpoints": [42, 84]}, "image_grid_pinpoints"),
    ],
)
def test_a_file_that_does_not_suit_is_passed_over(folders, tmp_path, text, tower, changes, reason):
    path = write_tower_gguf(tmp_path, folders[text])
    write_mmproj(tmp_path / "mmproj-m-F32.gguf", folders[tower], **changes)
    assert not spec_of(path).pictures and reason in spec_of(path).vision_refusal


def test_with_a_damaged_file_the_model_warns_answers_text_and_tells_a_picture_why_not(folders, tmp_path, caplog):
    path, tower = write_tower_gguf(tmp_path, folders["idefics3"]), tmp_path / "mmproj-m-F32.gguf"
    tower.write_bytes(tower.read_bytes()[:-100])
    with shoal.Engine(path, threads=1) as engine:
        assert engine.generate("a", GREEDY)[0].tokens and "runs as text alone" in caplog.text
        with pytest.raises(shoal.ShoalError, match=r"reads no pictures, since mmproj-m-F32\.gguf .* is cut off"):
            engine.chat(question("Well?", draw("page")), GREEDY)


def test_one_file_is_downloaded_with_a_model_or_later_and_goes_with_the_last_model(hub, folders, tmp_path):
    model = write_tower_gguf(tmp_path / "files", folders["gemma3"]).read_bytes()
    tower = (tmp_path / "files/mmproj-m-F32.gguf").read_bytes()
    files = hub.repositories["team/model"] = {"m-Q8_0.gguf": model, "Q4_0/m-Q4_0.gguf": model + b"\0"}
    pull(["team/model:Q8_0"])
    assert not downloaded_cards()["team/model:Q8_0"].spec.pictures
    files |= {"mmproj-F32.gguf": tower + b"\0", "mmproj-F16.gguf": tower}
    pull(["team/model:Q8_0", "team/model:Q4_0"])
    assert [file for file, _ in hub.sent] == ["m-Q8_0.gguf", "mmproj-F16.gguf", "Q4_0/m-Q4_0.gguf"]
    assert downloaded_cards()["team/model:Q8_0"].spec.pictures
    kept = cache.find_cached("team/model:Q8_0").with_name("mmproj-F16.gguf")
    cache.remove("team/model:Q8_0")
    assert spec_of(cache.find_cached("team/model:Q4_0")).pictures
    cache.remove("team/model:Q4_0")
    assert not kept.exists()


def test_a_job_may_gain_an_mmproj_file_but_not_change_or_lose_it(folders, tmp_path):
    path, tower = write_tower_gguf(tmp_path, folders["gemma3"]), tmp_path / "mmproj-m-F32.gguf"
    options = LoadOptions(backend="cpu")
    first = model_identity(path, options)
    write_mmproj(tower, folders["gemma3"], **{"clip.use_gelu": False})
    second = model_identity(path, options)
    tower.unlink()
    without = model_identity(path, options)
    assert (
        changed_keys({"model": without["model"], "backend": "cpu"}, without) == []
    )  # all that the first release stored
    assert changed_keys(without, first) == []
    on_gpu = without | {"backend": "openvino"}
    assert (
        changed_keys(on_gpu, without) == ["backend"] and changed_keys(on_gpu, model_identity(path, LoadOptions())) == []
    )
    assert changed_keys(first, second) == changed_keys(first, without) == ["mmproj"]
