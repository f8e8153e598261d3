import json
import re

import pytest

import shoal
from shoal.checkpoints.locate import locate
from shoal.checkpoints.remote import hub as cache
from tests.support.chats.chat_formats import TEMPLATES
from tests.support.commands import invoke
from tests.support.models import write_folder, write_gguf


def show(*arguments):
    return invoke("show", *arguments, "--backend", "cpu").stdout


def rows(text):
    return {first: rest for first, *rest in (re.split(r"  +", line) for line in text.splitlines())}


@pytest.fixture
def repository(hub, tiny, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_gguf(folder / "m-UD-Q4_0.gguf", tiny, lambda name: "Q4_0" if "ffn" in name else "Q8_0")
    write_gguf(folder / "m-F16.gguf", tiny, parts_of=12)
    write_gguf(folder / "m-Q8_0.gguf", tiny, "Q8_0", pre="superbpe")
    (folder / "imatrix.gguf").touch()
    hub.add_folder("team/m", folder)


def test_safetensors_are_described_from_their_headers(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    facts = rows(show("team/tiny"))
    assert [facts[key] for key in ("family", "context", "can do")] == [
        ["llama"],
        ["1,024 tokens"],
        ["completion, chat"],
    ]
    assert facts["formats"] == ["F32 100%"] and facts["size"][0].endswith(", not downloaded")
    assert facts["fits here"][0].startswith("yes, with a context of 1,024")
    assert "model.safetensors" not in dict(hub.sent) and not cache.cached_models()


def test_tools_and_reasoning_come_from_the_template(tmp_path):
    template = "{{ tools | tojson }}" + TEMPLATES["gemma4"]
    assert rows(show(write_folder(tmp_path, template=template)))["can do"] == ["completion, chat, tools, reasoning"]
    assert rows(show(write_folder(tmp_path, template=None)))["can do"] == ["completion"]


def test_it_fits_exactly_where_it_would_load(tiny, monkeypatch):
    needed = int(re.match(r"(\d+) MB with 100,000 tokens$", rows(show(tiny, "--ctx-size", 100_000))["memory"][0])[1])
    monkeypatch.setattr("shoal._host.free_memory", lambda: (needed - 1) * 10**6)
    assert rows(show(tiny, "--ctx-size", 100_000))["fits here"][0].startswith("no;")
    with pytest.raises(shoal.ShoalError, match=f"needs {needed} MB"):
        shoal.Engine(tiny, backend="cpu", ctx_size=100_000)
    monkeypatch.setattr("shoal._host.free_memory", lambda: (needed + 1) * 10**6)
    assert rows(show(tiny, "--ctx-size", 100_000))["fits here"][0].startswith("yes")


def test_a_gguf_repository_lists_each_model_and_why_one_cannot_run(hub, repository):
    text = show("team/m")
    assert [tag for tag in rows(text) if tag.startswith(":")] == [":Q4_0", ":F16"]
    assert re.fullmatch(r"Q8_0 \d+%, Q4_0 \d+%, F32 \d%", rows(text)[":Q4_0"][0])
    assert re.search("team/m:Q8_0 can't run: .*superbpe", text) and "/snapshots/" not in text
    assert rows(show("team/m:F16"))["formats"][0].startswith("F16 99%")
    assert not hub.sent


def test_a_downloaded_file_is_marked_and_needs_no_hub(hub, repository):
    locate("team/m:Q4_0")
    listed = rows(show("team/m"))
    assert listed[":Q4_0"][1].endswith(", downloaded") and "downloaded" not in listed[":F16"][1]
    hub.repositories.clear()
    assert rows(show("team/m"))["model"] == ["team/m:Q4_0"]


def test_each_listed_name_loads_its_own_file(hub):
    names = ["a-Q4_0.gguf", "larger-Q4_0.gguf", "a-MXFP4.gguf", "v2/a-Q4_0.gguf", "Q8_0/a-Q8_0-00001-of-00001.gguf"]
    hub.repositories["team/m"] = dict.fromkeys(names, b"")
    listed = cache.resolve_all("team/m")
    assert len(listed) == 4  # the one in v2 has no name of its own
    assert all(cache.resolve(name) == path for name, path in listed.items())


def test_a_model_that_cannot_run_is_an_error(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    hub.repositories["team/tiny"]["config.json"] = json.dumps({"model_type": "rwkv7"}).encode()
    with pytest.raises(shoal.ShoalError, match="rwkv7"):
        show("team/tiny")
