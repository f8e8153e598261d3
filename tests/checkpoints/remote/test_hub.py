import pytest
from huggingface_hub import constants

import shoal
from shoal.checkpoints.locate import locate
from shoal.checkpoints.remote import hub as cache
from tests.support.models import write_gguf


def test_a_downloaded_model_works_with_the_hub_gone(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    hub.repositories["team/tiny"]["pytorch_model.bin"] = b"never fetched"
    folder = locate("team/tiny")
    assert sorted(file for file, _ in hub.sent) == sorted(path.name for path in tiny.iterdir())
    hub.repositories.clear()
    assert locate("team/tiny") == folder
    with shoal.Engine("team/tiny") as engine:
        assert engine.generate("a", shoal.Sampling(max_tokens=1))[0].tokens


def test_offline_mode_is_named_for_a_model_and_for_one_shard(hub, tiny, monkeypatch):
    hub.add_folder("team/tiny", tiny)
    folder = locate("team/tiny", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(shoal.ShoalError, match="HF_HUB_OFFLINE is set"):
        locate("team/tiny")
    with pytest.raises(shoal.ShoalError, match="HF_HUB_OFFLINE is set"):
        cache.ensure_downloaded(folder / "model.safetensors")


def test_removing_a_model_keeps_its_forks_and_files_outside_the_cache(hub, tiny, tmp_path):
    assert cache.cached_models() == {}
    for name in ("team/a", "team/b", "team/c"):  # all at one commit
        hub.add_folder(name, tiny)
        locate(name)
    own = write_gguf(tmp_path / "own-Q8_0.gguf", tiny)
    (locate("team/b") / own.name).symlink_to(own)
    cache.remove("team/b:Q8_0")
    assert list(cache.cached_models()) == ["team/a", "team/b", "team/c"]
    cache.remove("team/b")
    assert list(cache.cached_models()) == ["team/a", "team/c"] and own.exists()


def test_a_damaged_download_is_never_kept(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    hub.damage = lambda data: data[:-4] + b"oops"
    with pytest.raises(shoal.ShoalError, match="damaged"):
        locate("team/tiny")
    hub.damage = lambda data: data
    assert (locate("team/tiny") / "model.safetensors").read_bytes() == (tiny / "model.safetensors").read_bytes()


def test_a_tag_downloads_only_its_own_files(hub, tiny, tmp_path):
    (tmp_path / "files").mkdir()
    for tag in ("Q4_0", "Q4_0_4_4", "BF16"):
        write_gguf(tmp_path / f"files/m.{tag}.gguf", tiny, tag[:4])
    write_gguf(tmp_path / "files/m-f16.gguf", tiny, parts_of=12)
    hub.add_folder("team/files", tmp_path / "files")
    assert locate("team/files:q4_0").name == "m.Q4_0.gguf"
    assert locate("team/files:F16").name == "m-f16-00001-of-00002.gguf"
    assert sorted(dict(hub.sent)) == ["m-f16-00001-of-00002.gguf", "m-f16-00002-of-00002.gguf", "m.Q4_0.gguf"]
    assert len(hub.sent) == 3
    with pytest.raises(shoal.ShoalError, match="no Q2_K file; add one of :BF16 :F16 :Q4_0"):
        locate("team/files:Q2_K")
    cache.remove("team/files:F16")
    assert list(cache.cached_models()) == ["team/files:Q4_0"]
    assert len(list((hub.cache / "models--team--files/blobs").iterdir())) == 1


def test_a_tokenizer_alone_downloads_no_weights(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    assert shoal.Tokenizer.load("team/tiny").encode("ab") == [97, 98]
    assert "model.safetensors" not in dict(hub.sent)


def test_a_missing_repository_is_named(hub):
    with pytest.raises(shoal.ShoalError, match="team/absent is neither a local path nor a repository"):
        locate("team/absent")
