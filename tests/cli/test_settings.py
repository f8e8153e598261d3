import json
import math
import shutil
from contextlib import nullcontext

import pytest
import typer

import shoal
from shoal.cli import build_app, serve
from shoal.options import parse_duration
from tests.support.commands import invoke, running
from tests.support.serving import wait_until

COMMAND = typer.main.get_command(build_app())


def models(server):
    return server._registry.names.served


def test_a_flag_beats_a_variable_then_a_models_table_then_the_top_of_the_file(configure, monkeypatch):
    text = 'ctx-size = 100\n[models."o/a"]\nctx_size = 200\n[models."o/b"]'

    def sizes(*arguments):
        return [model.options.ctx_size for model in models(configure(text, *arguments)).values()]

    assert sizes() == [200, 100]
    monkeypatch.setenv("SHOAL_CTX_SIZE", "300")
    assert sizes() == [300, 300]
    assert sizes("--ctx-size", 400) == [400, 400]


def test_every_flag_has_a_key_and_a_variable(configure, monkeypatch):
    for flag in COMMAND.commands["serve"].params:
        if flag.name not in ("config", "models"):
            key = flag.opts[0].removeprefix("--")
            with pytest.raises(shoal.ShoalError, match=f"^{key} in .*shoal.toml must be"):
                configure(f"{key} = 2020-01-01")
    for name, value in {"MODELS": "o/a, o/b", "DRAFTS": "0", "ALLOW_ORIGIN": "http://a,http://b"}.items():
        monkeypatch.setenv(f"SHOAL_{name}", value)
    server = configure("")
    assert [(name, model.options.drafts) for name, model in models(server).items()] == [("o/a", False), ("o/b", False)]
    assert server._app.user_middleware[0].kwargs["allow_origins"] == ["http://a", "http://b"]


def test_a_bad_or_misspelt_variable_is_named(configure, monkeypatch, caplog):
    monkeypatch.setenv("SHOAL_APIKEY", "x")
    configure("")
    assert "SHOAL_APIKEY is not a setting; did you mean SHOAL_API_KEY?" in caplog.text
    monkeypatch.setenv("SHOAL_PARALLEL", "many")
    with pytest.raises(shoal.ShoalError, match="SHOAL_PARALLEL is 'many'; it should be a valid integer"):
        configure("")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_are_relative_to_the_file_however_it_was_saved(configure, tmp_path, encoding):
    (tmp_path / "sql").mkdir()
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    lines = ['[models."é"]', 'model = "a.gguf"', 'draft = "o/small"', 'chat-template = "t.jinja"', 'lora.s = "sql"']
    model = models(configure("\r\n".join(lines).encode(encoding)))["é"]
    options = model.options
    assert (model.source, options.adapters) == (str(tmp_path / "a.gguf"), {"s": str(tmp_path / "sql")})
    assert (options.draft, options.chat_template) == ("o/small", "{{ messages }}")


def test_models_on_the_command_line_come_first_and_keep_their_tables(configure):
    text = '[models.a]\nmodel = "o/a"\ndraft = "o/d"\n[models.b]\nmodel = "o/b"\nparallel = 2'
    served = models(configure(text, "o/b", "o/c", "--alias", "x", "--alias", "y=a", "--draft", "o/e")).values()
    assert [(m.name, m.preload, m.aliases, m.options.parallel, m.options.draft) for m in served] == [
        ("b", True, ["x"], 2, "o/e"),
        ("o/c", True, [], 32, None),
        ("a", False, ["y"], 32, "o/d"),
    ]
    assert models(configure(text, "--no-drafts"))["a"].options.draft is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ctx-sise = 1", "unknown key 'ctx-sise'; did you mean ctx-size"),
        ("[models.a]\ntemprature = 1", r"\[models.a\] of .* did you mean temperature"),
        ('port = "80"', "port in .* must be a whole number"),
        ("parallel = true", "must be a whole number"),
        ("port = 70000", "port in .* is 70000; it should be less than or equal to 65535"),
        ('quant = "q9"', "quant in .* is 'q9'.*q8_0"),
        ("ctx-size = 1\nctx_size = 2", "twice"),
        ("temperature = 0", "move it into"),
        ("[models.a]\nport = 1", "move it above"),
        ("[models.a]\ntop-p = 2", r"\[models.a\] .* top_p is 2"),
        ("[models.a]\nparallel = 0", r"parallel in \[models.a\] .* is 0"),
        ("[models.Qwen2.5-7B]", 'needs quotes .*"Qwen2.5-7B"'),
        ('[models]\na = "o/a"', "must be a table"),
        ('draft = "C:\\Users\\m.gguf"', "line 1.*single quotes"),
        ('draft = "C:\\models\\m.gguf"', "line 1.*single quotes"),
        ('draft = "C:\\temp\\new.gguf"', "single quotes"),
        ('idle-timeout = "soon"', "idle-timeout in .* is 'soon'"),
        ('alias = "x=o/c"', "for no model"),
        ('[models.a]\nalias = "B"\n[models.b]', "already names b"),
        ("cluster = true\n[models.a]\nthreads = 1", "threads can't differ by model on a cluster"),
        ('[api-keys]\nann = "SECRET"\nbob = "SECRET"', "ann and bob have the same"),
        ('api-keys = ["SECRET=="]', "entry 1"),
        ('[api-keys]\nann = ""', "entry 1"),
        ('[api-keys]\nann = ["SECRET"]', "api-keys in .* must be text .* ann's is not"),
        ("api-key = SECRET", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_no_key_is_printed(configure, text, message):
    with pytest.raises(shoal.ShoalError, match=message) as raised:
        configure(text)
    assert "SECRET" not in str(raised.value)


def test_durations_are_read_as_ollama_reads_them():
    right = {"1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "90": 90, 90: 90, "0s": 0, "-0": 0, "1h30": None, "": None}
    right |= dict.fromkeys((-1, "-1", "-1m", 1e300), math.inf)
    assert {each: parse_duration(each) for each in right} == right


def test_each_model_answers_to_its_aliases_with_its_own_defaults(configure, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "m")
    (tmp_path / "m/generation_config.json").write_text('{"temperature": 1.5, "top_k": 7}')
    text = """
        ctx-size = 128
        [models.plain]
        model = "m"
        [models.calm]
        model = "m"
        alias = ["gpt-4o"]
        preload = false
        ctx-size = 64
        temperature = 0
        presence-penalty = -2
        max-tokens = 9
    """
    with running(configure(text)) as http:

        def tokens(model, **fields):
            body = {"prompt": "a", "model": model, "ignore_eos": True, "return_tokens": True, "seed": 1}
            return http.post("/completion", json=body | fields).json()["tokens"]

        assert [each["id"] for each in http.get("/v1/models").json()["data"][:3]] == ["plain", "calm", "gpt-4o"]
        assert [each["name"] for each in http.get("/api/ps").json()["models"]] == ["plain"]
        assert tokens("GPT-4o:latest") == tokens("plain", temperature=0, presence_penalty=-2, n_predict=9)
        own = tokens("calm", temperature=1.5, presence_penalty=0, n_predict=12)
        assert own == tokens("plain", n_predict=12) and own[:9] != tokens("calm")
        settings = http.get("/props?model=calm").json()["default_generation_settings"]
        assert (settings["n_ctx"], settings["params"]["top_k"], settings["params"]["n_predict"]) == (64, 7, 9)


def test_an_idle_model_unloads_and_ps_says_when(configure, tiny):
    server = configure('idle-timeout = "1h"', tiny, "--alias", "x", "--api-key", "k")
    with running(server) as http:
        http.headers["x-api-key"] = "k"

        def ps(**fields):
            assert http.post("/api/generate", json={"model": "x", **fields}).json()["done_reason"] == "load"
            return invoke("ps", "--port", http.base_url.port, "--api-key", "k").stdout.splitlines()[1].split()

        assert ps(keep_alive=-1)[-4:] == ["0", "0", "never", "x"]
        assert ps(keep_alive="junk")[-2] == "never"
        lease = server._registry.lease(tiny.name)
        http.post("/api/generate", json={"model": "x", "keep_alive": "1ms"})
        assert server._registry.seconds_left(tiny.name) == 0.001  # the count waits for its last user
        lease.close()
        wait_until(lambda: not http.get("/api/ps").json()["models"])
        assert http.get("/health").status_code == 200
        assert ps()[-2].startswith(("1:00:00", "0:59:"))


def test_each_keys_use_is_counted_under_its_name(configure, tiny, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    caplog.set_level("DEBUG", "shoal")
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
    with running(configure('api-key = "SECRET0"\n[api-keys]\nann = "SECRET1"\nbob = "SECRET2=="', tiny)) as http:
        for key, status in [("SECRET0", 200), ("SECRET1", 200), ("SECRET1", 200), ("ann", 401), ("", 401)]:
            assert http.post("/v1/completions", json=body, headers={"x-api-key": key}).status_code == status
        http.headers["authorization"] = "Bearer SECRET2=="
        row = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
        file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": json.dumps(row).encode()}).json()
        request = {"input_file_id": file["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
        batch = http.post("/v1/batches", json=request).json()
        wait_until(lambda: http.get(f"/v1/batches/{batch['id']}").json()["status"] == "completed", pause=0.05)
        metrics = http.get("/metrics", headers={"authorization": "Bearer SECRET0"}).text
    for name, requests in {"default": 1, "ann": 2, "bob": 1}.items():
        for counter, each in {"requests": 1, "prompt_tokens": 3, "generated_tokens": 2}.items():
            assert f'shoal_key_{counter}_total{{key="{name}",model="{tiny.name}"}} {requests * each}.0' in metrics
    assert "key=ann model=" in caplog.text and "SECRET" not in caplog.text + metrics


def test_the_disk_cache_is_on_unless_it_is_0(configure, monkeypatch):
    monkeypatch.setattr(serve, "started_head", lambda *_: nullcontext())

    def size(text, *arguments):
        return models(configure(text, "o/a", *arguments))["o/a"].options.disk_cache

    assert [size(""), size('disk-cache = "2GB"'), size("disk-cache = 0")] == ["auto", 2 * 10**9, 0]
    with pytest.raises(shoal.ShoalError, match="--disk-cache is '8'; give a size with its unit"):
        size("", "--disk-cache", "8")
    assert size("", "--disk-cache", "8GB", "--cluster") == 8 * 10**9
