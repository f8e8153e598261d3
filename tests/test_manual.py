"""Runs the manual's examples, and checks its names and links. What the manual shows is what Shoal promises.

SHOAL_TEST_MANUAL=FOLDER reads the manual of another checkout, to show that an earlier release's examples still work.

Each page runs from top to bottom in this process, in a folder of its own. A stand-in hub serves tiny models under the
names that the manual uses. Requests go to the page's latest server, and one is started if the page has none.
"""

import argparse
import csv
import dataclasses
import gc
import inspect
import io
import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Unpack, get_args, get_origin

import httpx
import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
import typer
from PIL import Image
from safetensors.numpy import load_file, save_file

import shoal
from shoal.cli import build_app
from shoal.engine.results import Usage
from tests.support.adapters import write_adapter, write_gguf_adapter
from tests.support.documents import REPORT, pdf
from tests.support.models import END, MINILM, SMOL, SMOLVLM, write_folder, write_gguf
from tests.support.platforms import needs_posix
from tests.support.serving import wait_until
from tests.support.tiny_models.families import write_bert
from tests.support.tiny_models.fixed_towers import add_tokens, write_tower_model
from tests.support.tiny_models.ollama_store import add_model
from tests.support.tiny_models.retrieval import write_retriever

CLI = typer.main.get_command(build_app())
CHECKOUT = Path(__file__).parents[1]
ROOT = Path(os.environ.get("SHOAL_TEST_MANUAL") or CHECKOUT).resolve()  # conftest.py clears the variable later
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The changelog names what is gone, and the other two describe private code.
PAGES = [page for page in ALL_PAGES if page.stem not in ("CHANGELOG", "architecture", "families")]

ADDRESS = "127.0.0.1:8080"
ANSWER = "Swordfish"  # what the tiny language model always says, a token for each letter
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each fenced block's language and text."""
    return FENCE.findall(page.read_text(encoding="utf-8"))


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def mentions(pattern, pages=PAGES):
    """The pieces of inline code that match."""
    found = {code for page in pages for code in re.findall(r"`([^`]+)`", prose(page)) if re.fullmatch(pattern, code)}
    assert found
    return found


def commands(script):
    """Each command's words, and its comment. A backslash or an open quote continues a line."""
    text = ""
    for line in script.replace("\\\n", "").splitlines():
        text += line + "\n"
        try:
            words = shlex.split(text, comments=True)
        except ValueError:
            continue
        yield words, line.partition("  # ")[2]
        text = ""
    assert not text, "a quote is never closed"


def parse(words):
    """Raises if the command line doesn't accept these words."""
    CLI.commands[words[0]].make_context(words[0], words[1:])


def value_after(words, flag):
    return words[words.index(flag) + 1]


def read_rows(name):
    path = Path(name)
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    lines = path.read_text().splitlines(keepends=True)
    return list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))


def write_language_model(folder):
    """A tiny model whose next token depends on the last one alone. It spells ANSWER after any prompt, and stops."""
    add_tokens(
        write_folder(folder, vocab_size=263, max_position_embeddings=32768),
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    )
    tensors = {
        name: np.ones_like(tensor) if "norm" in name else np.zeros_like(tensor)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    letters, states = list(ANSWER.encode()), np.zeros(263, int)
    states[letters] = range(1, len(letters) + 1)
    tensors["model.embed_tokens.weight"][range(263), states] = 1
    head = tensors["lm_head.weight"]
    # Where a grammar forbids the next letter, the model stops, or closes what it has opened.
    head[END], head[ord('"')], head[ord("}")] = 3, 2, 1
    head[[*letters, END], range(len(letters) + 1)] = 5
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The files of each repository that the manual names."""
    root = tmp_path_factory.mktemp("stand-ins")
    language, vision = write_language_model(root / "language"), write_tower_model(root / "vision", "idefics3")
    for folder in (language, vision):  # so that no result depends on a seed
        (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    others = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B", "Qwen/Qwen2.5-Coder-1.5B"
    return dict.fromkeys((SMOL, *others), language) | {
        SMOLVLM: vision,
        MINILM: write_bert(root / "embedder"),
        "cross-encoder/ms-marco-MiniLM-L6-v2": write_retriever(root, "bert_reranker"),
    }


@pytest.fixture(scope="module")
def user_files(stand_ins, tmp_path_factory):
    """A folder with every file that the examples name."""
    root, model = tmp_path_factory.mktemp("files"), stand_ins[SMOL]
    for name in ("docs/examples", "docs/images"):
        shutil.copytree(ROOT / name, root / name)
    shutil.copy(ROOT / "CONTRIBUTING.md", root)
    gguf = write_gguf(root / "model.gguf", model)
    for name in ("a", "b", "base"):
        shutil.copy(gguf, root / f"{name}.gguf")
    add_model(root / "ollama", "qwen3/8b", model=gguf)
    adapter = write_adapter(root / "adapters/sql", model)
    write_gguf_adapter(root / "chat-lora.gguf", adapter, {"q_proj": 4, "k_proj": 2})
    (root / "shop").mkdir()
    (root / "report.pdf").write_bytes(pdf(*REPORT))
    (root / "shop/manuals.csv").write_text("file\n../report.pdf\n")
    shutil.copytree(model, root / "checkpoint")
    (root / "shop/items.csv").write_text("product,photo\nlamp,lamp.png\n")
    Image.new("RGB", (16, 16), "red").save(root / "shop/lamp.png")
    return root


@pytest.fixture(scope="module")
def api_fields(tiny_server):
    schemas = tiny_server.http.get("/openapi.json").json()["components"]["schemas"]
    return {field for schema in schemas.values() for field in schema.get("properties", ())}


@pytest.fixture
def reader(smol, stand_ins, user_files, api_fields, hub, prompt_cache, tmp_path, monkeypatch, capsys, caplog):
    """`prompt_cache` gives it a SHOAL_HOME of its own, so that no other test finds its jobs."""
    for name, folder in stand_ins.items():
        files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "text")
        hub.repositories[name] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    monkeypatch.chdir(shutil.copytree(user_files, tmp_path / "work"))
    monkeypatch.setenv("OLLAMA_MODELS", str(user_files / "ollama"))
    reader = Reader(monkeypatch, capsys, caplog, smol, api_fields)
    with reader.server:
        yield reader


def is_probability(*values):
    return all(0 < value <= 1 for value in values)


# What a Python example must leave in its variables, by a call that it makes. Every example needs at least one entry.
PYTHON_RESULTS = {
    "for result in engine.generate(": lambda result, **_: (result.index, result.text) == (1, ANSWER),
    "results = engine.generate(": lambda results, reply, **_: [each.text for each in (*results, reply)] == [ANSWER] * 3,
    "engine.stream(": lambda chunk, **_: chunk.finish_reason == "stop",
    "Tokenizer.load(": lambda tokenizer, **_: tokenizer.encode("text", add_special=False) == list(b"text"),
    "prompt_logprobs=True": lambda scored, **_: not scored.tokens and len(scored.prompt_logprobs) == 14,
    "engine.score(": lambda paris, rome, **_: paris.logprob < rome.logprob < 0 and bytes(rome.tokens) == b" Rome",
    "engine.update_weights(": lambda engine, **_: engine._runner.model.has_new_weights,
    "engine.choose(": lambda decision, **_: decision.confidence == decision.probabilities[decision.choice] >= 0.5,
    "engine.parse(": lambda animal, **_: animal.name == ANSWER and animal.home in ("sea", "land", "air"),
    "tools=[": lambda messages, **_: messages[-1]["content"] in ("95 m", "490 m"),
    "engine.rerank(": lambda index, score, **_: index in (0, 1) and is_probability(score),
    "engine.batch(": lambda labelled, **_: labelled["error"].notna().tolist() == [False, False, True],
    "batches.create(": lambda batch, client, **_: ANSWER in client.files.content(batch.output_file_id).text,
    "decisions.create(": lambda refund, team, upset, **_: (
        team.choice in ("returns", "sales") and is_probability(refund.probability, team.confidence, upset.score)
    ),
}


def check_response(path, request, response):
    match path:
        case "/v1/models":
            assert [model["id"] for model in response["data"]][:1] == [SMOL]
        case "/v1/chat/completions" if "tools" in request:
            (call,) = response["choices"][0]["message"]["tool_calls"]
            assert call["function"]["name"] == request["tools"][0]["function"]["name"]
        case "/v1/chat/completions":
            assert re.fullmatch(request.get("regex", ANSWER), response["choices"][0]["message"]["content"])
        case "/v1/completions":
            for prompt, choice in zip(request["prompt"], response["choices"], strict=True):
                first, *rest = choice["logprobs"]["token_logprobs"]
                assert choice["text"] == prompt and first is None and len(rest) == len(prompt) - 1
        case "/completion":
            assert response["results"] == [ANSWER[: request["n_predict"]]] * len(request["prompts"])
        case "/infill":
            assert response["content"] == ANSWER and request["input_extra"][0]["text"] in response["prompt"]
        case "/v1/embeddings":
            assert [round(np.linalg.norm(each["embedding"]), 3) for each in response["data"]] == [1]
        case "/v1/rerank":
            assert len(response["results"]) == 1 and is_probability(response["results"][0]["relevance_score"])
        case "/v1/load_lora_adapter" | "/v1/unload_lora_adapter":
            assert response.startswith(f"Success: LoRA adapter '{request['lora_name']}'")
        case _:
            pytest.fail(f"add a check of what {path} returns")


def check_job(words, status):
    """The output must have each row that was asked for, with the kind of answer that the flags ask for."""
    rows = read_rows(value_after(words, "-o"))
    assert len(rows) == (int(value_after(words, "--limit")) if "--limit" in words else len(read_rows(words[2])))
    answered = [row for row in rows if not row.get("error")]
    assert len(rows) - len(answered) == (1 if status else 0)
    for row in answered:
        if "--choices" in words:
            assert row["output"] in value_after(words, "--choices").split(",") and is_probability(row["confidence"])
        elif "--json-schema" in words:
            assert json.loads(row["output"]) == {"sentiment": row["sentiment"], "stars": row["stars"]}
        elif words[1] == MINILM:
            assert len(row["output"]) == 48
        elif words[1] == SMOLVLM:
            assert row["output"]
        else:
            limit = int(value_after(words, "--max-tokens"))
            assert row["output"] == ANSWER[:limit] and ("cut_off" in row) == (limit <= len(ANSWER))
    if "--restart" in words:
        assert len(read_rows(value_after(words, "-o").replace(".", ".old-1."))) == len(rows)


class Reader:
    """Follows one page's examples, as a user would."""

    def __init__(self, monkeypatch, capsys, caplog, real_model, api_fields):
        self.monkeypatch, self.capsys, self.caplog = monkeypatch, capsys, caplog
        self.real_model, self.api_fields = real_model, api_fields
        self.variables = {"__name__": __name__}
        self.model = SMOL  # what MODEL and $MODEL stand for
        self.server, self.address, self.has_key = ExitStack(), None, False
        self.signal_handlers = {}
        # The commands set up their process, which here is the tests' own.
        monkeypatch.setattr(signal, "signal", self.signal_handlers.__setitem__)
        monkeypatch.setattr(gc, "freeze", lambda: None)
        monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
        caplog.set_level(logging.INFO, "shoal")

    def follow(self, language, text):
        if language in ("sh", "console"):
            script = text if language == "sh" else "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE))
            for words, comment in commands(script):
                self.shell(words, comment)
        elif language == "python":
            self.python(text)
        elif language == "json":
            json.loads(text)
        elif language == "toml":
            self.toml(text)

    def python(self, code):
        if "import peft" in code:  # tests/training runs it
            return
        checks = [check for call, check in PYTHON_RESULTS.items() if call in code]
        assert checks, "add this example to PYTHON_RESULTS"
        if ADDRESS in code:
            for name in re.findall(r'model="(\S+/\S+)"', code):
                self.invoke(["pull", name])
            code = code.replace(ADDRESS, self.running_address())
        if "tools=[" in code:  # a call must fit in max_tokens, which takes a real tokenizer
            code = code.replace(SMOL, str(self.real_model))
        exec(code, self.variables)
        for check in checks:
            assert check(**self.variables), inspect.getsource(check)

    def toml(self, text):
        settings = tomllib.loads(text)
        if "model_providers" in settings:  # Codex's
            return
        Path("shoal.toml").write_text(text)
        expected = [
            name
            for key, table in (settings["models"] if isinstance(settings["models"], dict) else {}).items()
            for name in (key, *table.get("alias", ()))
        ]
        served = self.serve(["serve", "--config", "shoal.toml"], next(iter(settings["api-keys"].values())))
        assert served >= set(expected) and httpx.get(f"http://{self.address}/props", trust_env=False).status_code == 401

    def shell(self, words, comment):
        words = words[words.index("|") + 1 :] if "|" in words else words
        environment = {}
        while words and re.match(r"[A-Z_]+=", words[0]):
            name, _, environment[name] = words.pop(0).partition("=")
        self.model = environment.pop("MODEL", self.model)
        match [self.model if word in ("MODEL", "$MODEL") else word for word in words]:
            case ["shoal", *arguments] | ["python", "-m", "shoal", *arguments]:
                with self.monkeypatch.context() as patch:
                    for name, value in environment.items():
                        patch.setenv(name, value)
                    patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Piped text.")))
                    self.shoal(arguments, comment)
            case ["curl", *arguments]:
                self.curl(arguments)
            case ["cp" | "sed", *arguments] if any(Path("docs/examples", Path(a).name).is_file() for a in arguments):
                subprocess.run(words, check=True)
            case ["docker", "run", *arguments]:
                parse(arguments[arguments.index("shoal") + 1 :])
            case ["python", "-m", module, *_] if module.startswith(("benchmarks.", "tests.")):
                assert (ROOT / f"{module.replace('.', '/')}.py").is_file()

    def shoal(self, words, comment):
        parse(words)
        if words[0] == "join" or "--cluster" in words:  # Ray may not start in this process
            return
        if words[0] == "launch":  # tests/support/agents.py runs the agents
            return
        # The other back ends take seconds to import, and doctor imports them all. Both have tests of their own.
        if words[0] == "doctor" or {"openvino", "mlx", "torch"} & set(words):
            return
        if words[0] == "serve":
            return self.check_server(words)
        if words[0] in ("ps", "status"):
            words = [words[0], "--port", self.running_address().partition(":")[2]]  # --watch would never end
        if words[0] == "check":  # which a stand-in rightly fails
            words = [word.replace(SMOL, str(self.real_model)) for word in words]
        status, printed = self.invoke(words)
        assert status == (3 if comment == "exits with 3" else 0)
        match words:
            case ["batch", *_]:
                check_job(words, status)
            case ["run", model, *_] if model == SMOLVLM:
                assert printed.strip()
            case ["run", _, *rest]:
                prompts = next((number for number, word in enumerate(rest) if word.startswith("--")), len(rest))
                assert printed.split() == [ANSWER] * max(prompts, 1)
            case ["pull" | "rm", model]:
                assert (model in self.invoke(["list"])[1]) == (words[0] == "pull")
            case ["list"]:
                assert "qwen3:8b" in printed
            case ["show", model, *_]:
                assert model in printed and re.search(r"fits here +yes", printed)
            case ["ps" | "status", *_]:
                assert "SmolLM2" in printed
            case ["stop", model]:
                assert model not in self.invoke(["ps"])[1]
            case ["check" | "perplexity", *_]:
                assert "perplexity" in printed
            case ["bench", *_]:
                assert re.search(r"\d+\.\d+", printed)
            case _:
                pytest.fail(f"add a check of what shoal {words[0]} prints")

    def invoke(self, words):
        """A command's exit status and standard output."""
        self.capsys.readouterr()
        status = CLI.main(words, standalone_mode=False)
        return status or 0, self.capsys.readouterr().out

    def check_server(self, words):
        key = os.environ.get("SHOAL_API_KEY")
        if "--config" in words:
            key = next(iter(tomllib.loads(Path(value_after(words, "--config")).read_text())["api-keys"].values()))
        models = [Path(word).stem if word.endswith(".gguf") else word for word in words[1:2] if word[0] != "-"]
        named = [words[number + 1] for number, word in enumerate(words) if word in ("--alias", "--lora")]
        assert self.serve(words, key) >= {*models, *(name.partition("=")[0] for name in named)}

    def serve(self, words, key=None):
        """Replaces the running server with this one, on a free loopback port. Returns the names of its models."""
        self.server.close()
        self.caplog.clear()
        self.signal_handlers.clear()
        thread = self.server.enter_context(ThreadPoolExecutor(1))
        server = thread.submit(CLI.main, [*words, "--host", "127.0.0.1", "--port", "0"], standalone_mode=False)
        self.server.callback(server.result)
        wait_until(lambda: signal.SIGTERM in self.signal_handlers or server.done())
        assert not server.done()
        self.server.callback(self.signal_handlers[signal.SIGTERM], signal.SIGTERM, None)
        wait_until(lambda: "serving on" in self.caplog.text or server.done(), 300)
        self.address = re.search(r"serving on http://(127\.0\.0\.1:\d+)", self.caplog.text)[1]
        response = httpx.get(f"http://{self.address}/v1/models", headers={"x-api-key": key or ""}, trust_env=False)
        self.has_key = bool(key)
        return {model["id"] for model in response.json()["data"]}

    def running_address(self, *, sends_key=False):
        """An example that sends no key is not meant for a server that needs one."""
        if not self.address or (self.has_key and not sends_key):
            self.serve(["serve", SMOL])
        return self.address

    def curl(self, arguments):
        parser = argparse.ArgumentParser()
        parser.add_argument("url")
        parser.add_argument("-d")
        parser.add_argument("-H", action="append", default=["Content-Type: application/x-www-form-urlencoded"])
        given = parser.parse_args(arguments)
        headers, path = dict(header.split(": ") for header in given.H), given.url.partition(ADDRESS)[2]
        url = f"http://{self.running_address(sends_key='Authorization' in headers)}{path}"
        method = "POST" if given.d else "GET"
        response = httpx.request(method, url, content=given.d, headers=headers, timeout=120, trust_env=False)
        assert response.status_code == 200, response.text
        request = json.loads(given.d or "{}")
        assert request.keys() <= self.api_fields  # the server would ignore an unknown field
        check_response(path, request, response.json())


@needs_posix
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_examples_work(page, reader):
    for language, text in blocks(page):
        try:
            reader.follow(language, text)
        except Exception as error:
            error.add_note(f"in this example of {page.name}:\n{text}")
            raise


@pytest.mark.slow
def test_the_python_examples_are_typed(tmp_path):
    examples = "\n".join(text for language, text in blocks(ROOT / "docs/python.md") if language == "python")
    types = """
from typing import Any, assert_type

class Table:
    def itertuples(self) -> None: ...

assert_type(engine.parse("a", Animal), Animal)
assert_type(engine.parse([{"role": "user", "content": "a"}], Animal), Animal)
assert_type(engine.parse(["a"], Animal), list[Animal | shoal.ShoalError])
assert_type(engine.choose("a", ["b", "c"]), shoal.Decision)
assert_type(engine.choose(["a"], ["b", "c"]), list[shoal.Decision])
assert_type(engine.batch(["a"], "out"), list[dict[str, Any]])
assert_type(engine.batch(Table(), "out"), Table)
"""
    sample = tmp_path / "sample.py"
    sample.write_text(examples.replace("import pandas", "import pandas  # type: ignore") + types)
    result = subprocess.run([sys.executable, "-m", "mypy", "src", sample], cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_importing_shoal_imports_nothing_slow_or_optional():
    script = "import sys, shoal; print(*{'fastapi', 'pandas', 'prompt_toolkit', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def flags_of(command):
    return {flag for each in CLI.commands[command].params for flag in (*each.opts, *each.secondary_opts)} | {"--help"}


@cache
def source():
    return "\n".join(file.read_text(encoding="utf-8") for file in Path(shoal.__file__).parent.rglob("*.py"))


def test_the_flags_exist():
    llama_cpps = "--jinja --metrics --embeddings --reranking --pooling --mmproj --chat-template-file --context-shift"
    llama_cpps += " --n-cpu-moe --fit"
    others = {*llama_cpps.split(), "--sentence-transformers-dense-modules", "--build-arg", "--size", "--passages"}
    others |= {"--model_args", "--batch_size"}  # lm-eval's
    every_flag = {flag for command in CLI.commands for flag in flags_of(command)}
    for code in mentions(r"--.*"):
        assert set(re.findall(r"--[\w-]+", code)) <= every_flag | others, code
    for code in mentions(r"shoal [a-z].*"):
        assert set(re.findall(r"--[\w-]+", code)) <= flags_of(code.split()[1]), code


def test_the_variables_exist():
    known = {"SHOAL_" + flag.lstrip("-").upper().replace("-", "_") for flag in flags_of("serve")} | {"SHOAL_MODELS"}
    known |= set(re.findall(r'"(SHOAL_\w+)"', source()))
    known |= {"SHOAL_TEST_SEED", "SHOAL_TEST_MANUAL", "SHOAL_SCREENSHOTS"}
    assert {name for page in PAGES for name in re.findall(r"SHOAL_[A-Z_]+", page.read_text(encoding="utf-8"))} <= known


def test_the_routes_exist(tiny_server):
    """A route refuses a method that it lacks with a 405, where an unknown path gets a 404."""
    assert tiny_server.http.put("/v1/unknown").status_code == 404
    described = tiny_server.http.get("/openapi.json").json()["paths"]
    folders, chat_commands, exos = "data|etc|home|root|usr", "bye|clear|exit|help|system", "instance"
    for code in mentions(rf"([A-Z]+ )?/(?!({folders}|{chat_commands}|{exos})\b)[\w/.-]*"):
        method, _, path = code.rpartition(" ")
        assert tiny_server.http.put(path).status_code == 405, code
        assert not method or method.lower() in described[path.replace("ID", "{id}")], code


def test_the_routes_answer_under_their_other_names(tiny_server):
    for path in ("/", "/v1/health", "/models"):
        assert tiny_server.http.get(path).status_code == 200
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path in ("/completions", "/chat/completions"):
        assert tiny_server.post(path, **body).status_code == 200


def parameters(method):
    """Their names in order, without `self`. `**options: Unpack[Keys]` stands for each of those keys."""
    for each in list(inspect.signature(method).parameters.values())[1:]:
        is_unpacked = get_origin(each.annotation) is Unpack
        yield from get_args(each.annotation)[0].__annotations__ if is_unpacked else [each.name]


def test_the_python_names_exist():
    classes = {name: getattr(shoal, name) for name in shoal.__all__}
    members = {name: set(dir(kind)) for name, kind in classes.items()} | {"shoal": set(classes)}
    members["ShoalError"] = set(dir(shoal.ShoalError("a message")))
    for name, kind in (classes | {"Usage": Usage}).items():
        if dataclasses.is_dataclass(kind):
            members.setdefault(name, set()).update(field.name for field in dataclasses.fields(kind))
    for code in mentions(rf"({'|'.join(members)})\.(?!toml|chats|attachments|lm_eval)\w+"):
        owner, member = code.split(".")
        assert member in members[owner], code

    page = [ROOT / "docs/python.md"]
    methods = dict(inspect.getmembers(shoal.Engine, inspect.isfunction))
    keywords = {name: list(parameters(method)) for name, method in methods.items()}
    for code in mentions(r"[a-z]+\([\w, ]*\)", page):
        method, *arguments = re.findall(r"\w+", code)
        assert keywords[method][: len(arguments)] == arguments, code
    error_codes = re.findall(r'\bcode ?= ?"(\w+)"', source())
    others = "shoal", "for", "None", "True", "False", "model_validate_json", "error", "cache_prompt"  # not Shoal's
    known = set().union(*members.values(), *keywords.values(), error_codes, others)
    assert {code.partition("=")[0] for code in mentions(r"\w+(=\w+)?", page)} <= known


def test_the_extras_and_make_targets_exist():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"""['"]\.\[([\w-]+)\]""", text)) <= set(extras)
    targets = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert {word for code in mentions(r"make .*") for word in code.split()[1:]} <= set(targets)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_resolve():
    broken = []
    for page in ALL_PAGES:
        for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', re.sub(r"`[^`]+`", "", prose(page))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(([\w/.-]+\.md)", prose(ROOT / "README.md")))
    assert {page.relative_to(ROOT).as_posix() for page in ALL_PAGES} - linked == {"README.md"}
