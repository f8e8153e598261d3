import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest

import shoal
from tests.support.platforms import needs_linux, needs_posix
from tests.support.serving import wait_until

SHOAL = [sys.executable, "-m", "shoal"]
GREEDY = ["--temperature", "0", "--max-tokens", "12"]


def run(*arguments, stdin=b""):
    result = subprocess.run([*SHOAL, *map(str, arguments)], input=stdin, capture_output=True, timeout=300)
    return result.returncode, *(each.decode().replace(os.linesep, "\n") for each in (result.stdout, result.stderr))


@pytest.fixture(scope="module")
def reply(smol):
    with shoal.Engine(smol) as engine:
        roles = ["user", "assistant"] * 2
        yield (
            lambda *turns: (
                engine.chat(
                    [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)],
                    shoal.Sampling(temperature=0, max_tokens=12),
                ).text
            )
        )


def test_run_prints_answers_in_order_and_all_else_to_stderr(smol, reply):
    status, out, errors = run("run", smol, "Name a fish.", "-", "Hi", *GREEDY, stdin="Où?\r\n".encode("utf-16"))
    assert (status, out) == (0, "\n\n".join(map(reply, ["Name a fish.", "Où?", "Hi"])) + "\n")
    assert "Q8_0 (quantised at load" in errors
    assert run("run", smol, *GREEDY, stdin=b"Hi\n")[1] == reply("Hi") + "\n"


@needs_posix
def test_run_chats_in_a_terminal_and_remembers_the_turns(smol, reply):
    controller, terminal = os.openpty()
    os.write(controller, b"Name a fish.\nAnother.\n/clear\nHi\n/exit\n")
    result = subprocess.run([*SHOAL, "run", str(smol), *GREEDY], stdin=terminal, capture_output=True, timeout=300)
    os.close(controller), os.close(terminal)
    first = reply("Name a fish.")
    assert result.stdout.decode() == f"{first}\n{reply('Name a fish.', first, 'Another.')}\n{reply('Hi')}\n"


def test_bench_prints_llama_cpps_columns(tiny):
    rows = [
        json.loads(line) for line in run("bench", tiny, "--pp", 40, "--tg", 4, "--pl", "1,3", "--json")[1].splitlines()
    ]
    assert [(row["pp"], row["tg"], row["pl"], row["n_kv"]) for row in rows] == [(40, 4, 1, 44), (40, 4, 3, 132)]
    assert all(row["speed_pp"] > 0 and row["speed_tg"] > 0 for row in rows)
    assert "S_TG t/s" in run("bench", tiny, "--pl", 1)[1]


def test_each_failure_is_one_line_with_no_traceback(tiny, tmp_path, hub):
    (tmp_path / "page.gguf").write_text("<html>")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "already in use": ["serve", tiny, "--port", taken.getsockname()[1]],
            "not a GGUF file": ["serve", tmp_path / "page.gguf", "--port", 0],
            "neither a local path nor a repository": ["run", "team/absent", "a"],
            "--kv-tokens": ["run", tiny, "a", "--kv-tokens", 10**9],
            "temperature is -1": ["run", tiny, "a", "--temperature", -1],
            "standard input is empty": ["run", tiny],
            "--pl is 'x'": ["bench", tiny, "--pl", "x"],
        }
        for words, arguments in cases.items():
            status, out, errors = run(*arguments)
            assert (status, out, errors.count("\n")) == (1, "", 1), errors
            assert errors.startswith("error: ") and words in errors


def test_pull_list_and_rm(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    assert run("pull", "team/tiny")[0] == 0
    assert run("list")[1].splitlines()[1].startswith("team/tiny ")
    assert (run("rm", "team/tiny")[0], run("list")[1], run("rm", "team/tiny")[0]) == (0, "", 1)
    assert not list(hub.cache.glob("models--*"))


@contextmanager
def server(*arguments):
    with subprocess.Popen(
        [*SHOAL, "serve", *map(str, arguments), "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, next(line for line in process.stderr if line.startswith("serving on")).split()[-1]
        finally:
            process.kill()


def test_serve_gives_the_librarys_answer_and_the_dashboard(smol, reply):
    body = {"messages": [{"role": "user", "content": "Name a fish."}], "temperature": 0, "max_tokens": 12}
    with server(smol) as (_, url), httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
        assert choice["message"]["content"] == reply("Name a fish.")
        assert "javascript" in client.get("/web/frame.js").headers["content-type"]


@needs_linux
def test_an_idle_server_sleeps_and_sigterm_drains(smol):
    with server(smol) as (process, url):
        httpx.post(f"{url}/completion", json={"prompt": "a", "n_predict": 4}, trust_env=False, timeout=60)
        threads = [psutil.Process(thread.id) for thread in psutil.Process(process.pid).threads()]
        wait_until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads if thread.is_running()))
        body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=60) as response:
            process.send_signal(signal.SIGTERM)
            *_, last, done = filter(None, response.iter_lines())
        assert (json.loads(last[6:])["timings"]["predicted_n"], done) == (300, "data: [DONE]")
        assert process.wait(60) == 0
