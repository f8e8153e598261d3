import json

import pytest

import shoal
from shoal.checkpoints.locate import locate, open_checkpoint
from shoal.checkpoints.ollama import store as stores
from shoal.cli.models import list_models, pull, rm
from shoal.jobs.job import model_identity
from shoal.options import LoadOptions
from shoal.service.callers import Caller
from shoal.service.registry import Registry
from shoal.text.chat.conversation import Conversation
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.models import write_gguf
from tests.support.pictures import draw, question
from tests.support.serving import serving
from tests.support.tiny_models.fixed_towers import rename_token, write_tower_gguf, write_tower_model
from tests.support.tiny_models.ollama_store import add_model, rewritten

GREEDY = shoal.Sampling(temperature=0, max_tokens=8)
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", tiny)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def prompt(name, *messages):
    return Conversation(messages).prompt(read_vocabulary(open_checkpoint(locate(name)))).text


def test_a_model_answers_as_its_file_does_and_the_store_stays_as_it_was(store, model):
    def state():
        return {path: path.stat().st_mtime_ns for path in store.rglob("*")}

    add_model(store, "tiny/1b", model=model, license="MIT", draft=model)
    before = state()
    with shoal.Engine("tiny:1b", threads=1) as engine, shoal.Engine(model, threads=1) as plain:
        assert engine.generate("a", GREEDY)[0].tokens == plain.generate("a", GREEDY)[0].tokens
    for command in (pull, rm):
        with pytest.raises(shoal.ShoalError, match=f"use `ollama {command.__name__}`"):
            command(["tiny:1b"])
    assert state() == before


@pytest.mark.parametrize(
    ("stored", "listed", "others"),
    [
        ("qwen3.5/latest", "qwen3.5:latest", ["qwen3.5", "Qwen3.5:LATEST", "registry.ollama.ai/library/qwen3.5"]),
        ("registry.ollama.ai/ann/m/q4_K_M", "ann/m:q4_K_M", ["ann/m:q4_k_m"]),
        ("hf.co/team/m-GGUF/Q8_0", "hf.co/team/m-GGUF:Q8_0", []),
    ],
)
def test_names_are_ollamas_own(store, hub, model, stored, listed, others, capsys):
    path = add_model(store, stored, model=model)
    add_model(store, "large/cloud")
    assert {locate(name) for name in (listed, *others)} == {path}
    list_models()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["NAME", listed]


@pytest.mark.parametrize("name", ["tiny", "tiny:2b", "../library/tiny:1b", "tiny:..", "t*:1b", "tiny/1b/"])
def test_other_names_find_nothing(store, model, name):
    add_model(store, "tiny/1b", model=model)
    assert stores.find(name) is None


def test_the_default_places_are_the_users_and_then_the_services(model, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(stores, "_SERVICE_STORE", tmp_path / "service")
    own = add_model(tmp_path / ".ollama/models", "a/latest", model=model)
    _, shared = (add_model(tmp_path / "service", f"{name}/latest", model=model) for name in "ab")
    assert stores.models() == {"a:latest": own, "b:latest": shared} and locate("b") == shared


def test_a_server_lists_it_and_loads_it_once_under_any_spelling(store, hub, model):
    add_model(store, "tiny/latest", model=model)
    with serving() as served:
        assert [each["name"] for each in served.http.get("/api/tags").json()["models"]] == ["tiny:latest"]
        for name in ("tiny", "TINY:latest", "library/tiny"):
            assert served.post("/v1/completions", model=name, prompt="a", max_tokens=1).status_code == 200
        assert [each["name"] for each in served.http.get("/api/ps").json()["models"]] == ["tiny:latest"]
        assert served.post("/api/show", model="tiny").json()["details"]["family"] == "llama"


def test_a_stored_name_is_never_taken_for_a_clients_placeholder(store, model):
    add_model(store, "gpt-oss/20b", model=model)
    registry = Registry([str(model)], LoadOptions())
    assert [registry.resolve(name, Caller()) for name in ("gpt-oss:20b", "gpt-4")] == ["gpt-oss:20b", "m"]


def test_the_system_prompt_and_messages_open_a_chat(store, model):
    history = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    plain = add_model(store, "plain/latest", model=model)
    mario = add_model(store, "mario/latest", model=model, system="Be Mario.", messages=history, template="unused")
    assert prompt("mario", HI) == prompt("plain", {"role": "system", "content": "Be Mario."}, *history, HI)
    assert "Mario" not in prompt("mario", {"role": "system", "content": "Be Luigi."}, HI)
    assert model_identity(plain, LoadOptions()) != model_identity(mario, LoadOptions())


def test_parameters_are_defaults_and_the_others_are_named(store, model, script, caplog):
    params = {"stop": ["<|im_start|>", "User:"], "temperature": 0.25, "top_k": 7, "num_ctx": 9, "mirostat": 1}
    add_model(store, "m/latest", model=model, params=params)
    with serving("m") as served:
        defaults = served.http.get("/props").json()["default_generation_settings"]["params"]
        assert (defaults["temperature"], defaults["top_k"]) == (0.25, 7)
        script("one User: two")
        for fields, text in (({}, "one "), ({"stop": ["two"]}, "one User: ")):
            assert served.post("/completion", prompt="a", **fields).json()["content"] == text
    assert 256 in read_vocabulary(open_checkpoint(locate("m"))).end_tokens
    assert "no default for mirostat from" in caplog.text


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_modelfiles_template_serves_a_file_that_has_none(store, model, tmp_path, adds_bos):
    keys = {"tokenizer.chat_template": None, "tokenizer.ggml.bos_token_id": 258}
    bare = rewritten(model, tmp_path / "bare.gguf", keys=keys | {"tokenizer.ggml.add_bos_token": adds_bos})
    add_model(store, "m/latest", model=bare, template="[Q] {{ .Prompt }} [A]")
    vocabulary = read_vocabulary(open_checkpoint(locate("m")))
    assert (
        vocabulary.decode(Conversation([HI]).prompt(vocabulary).tokens(vocabulary)) == "<s>" * adds_bos + "[Q] Hi [A]"
    )
    for template in ("{{ .Prompt }}", "{{ unheardOf .Prompt }}"):
        add_model(store, "m/latest", model=bare, template=template)
        with pytest.raises(shoal.ShoalError, match="`chat_template`"):
            prompt("m", HI)


def test_a_projector_reads_pictures_through_the_modelfiles_template(store, tmp_path):
    rename_token(write_tower_model(tmp_path, "llava"), "<s>", "<unk>")
    path = write_tower_gguf(tmp_path / "gguf", tmp_path, "llava")
    bare = rewritten(path, tmp_path / "bare", keys={"tokenizer.chat_template": None})
    (projector,) = path.parent.glob("*mmproj*")
    add_model(store, "llava/latest", model=bare, projector=projector, template="Q: {{ .Prompt }} A:")
    chat, jinja = question("Well?", draw("page")), "Q: {{ messages[0].content + '' }} A:"
    with shoal.Engine("llava", threads=1) as engine, shoal.Engine(path, threads=1, chat_template=jinja) as plain:
        ours, expected = (each.chat(chat, GREEDY) for each in (engine, plain))
    assert (ours.tokens, ours.usage.prompt_tokens) == (expected.tokens, expected.usage.prompt_tokens)


@pytest.mark.parametrize(("layer", "words"), [("tensor", "MLX"), (None, "cloud model")])
def test_what_would_be_wrong_to_ignore_is_refused_by_name(store, model, layer, words):
    add_model(store, "m/latest", **({"model": model, layer: "x"} if layer else {}))
    with pytest.raises(shoal.ShoalError, match=f"m:latest .*{words}"):
        shoal.Engine("m")


def test_a_damaged_store_says_to_pull_again(store, model):
    path = add_model(store, "m/latest", model=model)
    layer = json.loads(path.read_text())["layers"][0]
    layers = [[layer | {"digest": digest}] for digest in ("sha256:" + "0" * 64, "../../m.gguf", 3)]
    for text in ("", "[]", *(json.dumps({"layers": each}) for each in layers)):
        path.write_text(text)
        with pytest.raises(shoal.ShoalError, match="ollama pull m:latest"):
            open_checkpoint(path)
    for params in ("{", [1], {"stop": 3}):
        with pytest.raises(shoal.ShoalError, match="damaged"):
            open_checkpoint(add_model(store, "m/latest", model=model, params=params))


@pytest.mark.parametrize("runners", [[], ["mlx", "llamacpp"], ["llamacpp", "ggml"]])
def test_both_layouts_of_the_store_are_read_and_the_newer_wins(store, model, runners):
    for name in ("old/latest", "both/latest"):
        add_model(store, name, model=model, system="Old")
    add_model(store, "both/latest", runners=runners, model=model, system="New")
    assert sorted(stores.models()) == ["both:latest", "old:latest"]
    assert "New" in prompt("both", HI) and "Old" in prompt("ollama.com/library/old", HI)
    with shoal.Engine("registry.ollama.ai/library/both:latest") as engine:
        assert engine.generate("a", GREEDY)[0].tokens
