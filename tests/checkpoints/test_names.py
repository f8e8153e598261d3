import re

import pytest

import shoal
from shoal.checkpoints.locate import locate, served_name
from shoal.checkpoints.remote.hub import id_in
from shoal.cli.models import pull, rm
from shoal.options import LoadOptions
from shoal.service.callers import Caller
from shoal.service.registry import Registry
from tests.support.models import write_gguf
from tests.support.tiny_models.ollama_store import add_model


@pytest.fixture
def repositories(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    data = write_gguf(tmp_path / "m.gguf", tiny).read_bytes()
    hub.add_folder("team/Minnow-1B", tiny)
    hub.repositories["team/gpt-fish-GGUF"] = {f"{name}.gguf": data for name in ("eagle3-f-Q8_0", "f-F16", "g-F16")}


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:latest", "a/b"),
        ("huggingface.co/a/b:Q8_0", "a/b:Q8_0"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b?library=transformers#usage", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/main/UD-Q4_K_XL", "a/b:UD-Q4_K_XL"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("https://huggingface.co/a/b/resolve/main/Q8/m-Q8_0-00002-of-00003.gguf?download=true", "a/b:m-Q8_0"),
        ("https://huggingface.co/a/b?show_file_info=Q8%2Fm-Q8_0.gguf", "a/b:m-Q8_0"),
        ("https://example.com/a/b", "https://example.com/a/b"),
    ],
)
def test_an_address_gives_its_id(address, expected):
    assert id_in(address) == expected


def test_another_revision_is_refused():
    with pytest.raises(shoal.ShoalError, match="names a revision"):
        locate("https://huggingface.co/a/b/tree/v2")


def test_every_form_of_a_name_means_one_model(repositories):
    pull(["https://huggingface.co/team/Minnow-1B", "hf.co/team/gpt-fish-GGUF"])
    registry = Registry(["hf.co/team/Minnow-1B"], LoadOptions())
    for name in ("team/minnow-1b", "hf.co/team/Minnow-1B", "minnow-1B"):
        assert locate(name) == locate("team/Minnow-1B") and registry.resolve(name, Caller()) == "team/Minnow-1B"
    assert locate("gpt-fish:F16").name == "f-F16.gguf" and served_name("gpt-fish") == "team/gpt-fish-GGUF"
    assert registry.resolve("gpt-fish", Caller()) == "team/gpt-fish-GGUF"  # and not a stand-in for OpenAI's model
    with shoal.Engine("minnow-1b") as engine:
        assert engine.generate("a", shoal.Sampling(max_tokens=1))[0].tokens
    rm(["minnow-1b"])
    with pytest.raises(shoal.ShoalError, match="no file, folder or downloaded model"):
        locate("minnow-1b")


def test_a_short_name_never_guesses(repositories, hub, tiny, tmp_path):
    hub.add_folder("other/Minnow-1B", tiny)
    pull(["team/Minnow-1B", "other/Minnow-1B"])
    with pytest.raises(shoal.ShoalError, match="give one of other/Minnow-1B, team/Minnow-1B"):
        rm(["Minnow-1B"])
    manifest = add_model(tmp_path / "ollama", "minnow-1b/latest", model=tmp_path / "m.gguf")
    assert locate("minnow-1b") == manifest


@pytest.mark.parametrize("name", ["minow-1b", "minnow", "team/Minow-1B", "teem/Minnow-1B"])
def test_a_near_miss_is_told_the_name(repositories, name):
    pull(["team/Minnow-1B"])
    for find in (locate, lambda name: Registry([], LoadOptions()).resolve(name, Caller())):
        with pytest.raises(shoal.ShoalError, match=r"did you mean team/Minnow-1B\?"):
            find(name)


def test_each_tag_that_an_error_offers_works(repositories):
    with pytest.raises(shoal.ShoalError, match="no Q8_0 file") as refusal:
        locate("team/gpt-fish-GGUF:Q8_0")
    tags = re.findall(r" (:\S+)", str(refusal.value))
    assert [locate("team/gpt-fish-GGUF" + tag).stem for tag in tags] == ["f-F16", "g-F16", "eagle3-f-Q8_0"]
