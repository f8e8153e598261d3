"""The commands that use their user's running server, and the habits that Ollama's users bring."""

import json
import os
import stat
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import ollama
import pytest

from shoal._local_server import LocalServer, folder
from tests.support.models import write_folder
from tests.support.platforms import needs_posix
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.families import write_bert

KEY = "k" * 24
SEEDED = ["--seed", "1", "--max-tokens", "12", "--typical-p", "0.9", "--stop", "zz"]


def shoal(*words, **variables):
    command = [sys.executable, "-m", "shoal", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=os.environ | variables)


@pytest.fixture
def server(tiny, home):
    with serving(tiny, access={"api_keys": [f"ann={KEY}", f"bob={KEY}b"]}, is_found=True, ctx_size=256) as served:
        yield served


def test_run_uses_the_server_and_answers_as_it_does_alone(tiny, server):
    words = ["run", tiny, "One", "Two", "--system", "Be brief", *SEEDED]
    shared, alone, other = shoal(*words, "--ctx-size", 256), shoal(*words, "--local"), shoal(*words, "--quant", "q4_0")
    assert shared.stdout == alone.stdout != "" and server.url in shared.stderr and "loaded" not in shared.stderr
    assert "loaded" in alone.stderr and "another --quant" in other.stderr and "loaded" in other.stderr
    assert server.stats.submitted == 2
    refused = shoal("run", tiny, "long " * 100)
    assert refused.returncode == 1 and "too long" in refused.stderr


def test_a_run_through_a_server_imports_no_engine(tiny, server):
    imports = shoal("run", tiny, "One", *SEEDED, PYTHONPROFILEIMPORTTIME="1").stderr
    assert server.url in imports and not any(f" {name}\n" in imports for name in ("numpy", "llvmlite", "fastapi"))


def test_another_model_of_the_same_name_is_not_taken_for_it(tiny, server, tmp_path):
    twin = write_folder(tmp_path / tiny.name, seed=5)
    assert "loaded" in shoal("run", twin, "One", *SEEDED).stderr
    assert shoal("run", "gpt-oss-9000", "One").returncode == 1 and not server.stats.submitted


def test_another_program_on_the_port_gets_no_prompt_and_no_secret(tiny, server):
    (real,), seen = LocalServer.running(), []

    class Impostor(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            seen.append(f"{self.requestline} {self.headers}")
            answer = server.http.get(self.path).content  # it even asks the real one
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Impostor) as other, replace(real, port=other.server_port).announced():
        threading.Thread(target=other.serve_forever, daemon=True).start()
        real.path.unlink()
        assert "loaded" in shoal("run", tiny, "private words", *SEEDED).stderr
        other.shutdown()
    assert seen and all(each.startswith("GET /local/proof") and real.secret not in each for each in seen)


@needs_posix
def test_the_secret_is_the_users_alone_and_goes_with_the_server(tiny, home):
    with serving(tiny, is_found=True) as served:
        (record,) = folder().iterdir()
        assert stat.S_IMODE(record.stat().st_mode) == 0o600
        assert served.post("/local/load", name=served.name).status_code == 403
    assert not record.exists()


def test_ps_status_and_stop_find_the_server_by_themselves(tiny, server):
    assert [each["name"] for each in json.loads(shoal("ps", "--json").stdout)] == [server.name]
    assert len(json.loads(shoal("status", "--json").stdout)["nodes"]) == 1
    assert "is unloaded" in shoal("stop", server.name).stderr and not server.registry.runners()
    assert shoal("stop", tiny).returncode == 1


@needs_posix
def test_launch_starts_a_server_for_the_agent_and_stops_it_afterwards(tiny, home, tmp_path):
    agent = tmp_path / "opencode"
    agent.write_text(
        f"#!{sys.executable}\nimport json, os, sys, httpx\n"
        'config = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])\n'
        'listed = httpx.get(config["provider"]["shoal"]["options"]["baseURL"] + "/models").json()["data"][0]["id"]\n'
        "print(json.dumps([sys.argv[1:], config, listed]))\nsys.exit(7)\n"
    )
    agent.chmod(0o755)
    done = shoal("launch", "opencode", tiny, "--ctx-size", 300, "--", "run", "--help", PATH=str(tmp_path))
    arguments, config, listed = json.loads(done.stdout)
    assert (done.returncode, arguments, config["model"]) == (7, ["run", "--help"], f"shoal/{listed}")
    assert config["provider"]["shoal"]["models"][listed]["limit"]["context"] == 300
    wait_until(lambda: not list(folder().glob("*.json")))
    assert "npm install -g @openai/codex" in shoal("launch", "codex", tiny, PATH=str(tmp_path)).stderr


def publish(hub, name, path):
    hub.repositories[name] = {
        str(each.relative_to(path)): each.read_bytes() for each in path.rglob("*") if each.is_file()
    }


def test_ollamas_client_pulls_lists_and_deletes_and_a_nameless_request_finds_its_model(tiny, hub, home, tmp_path):
    publish(hub, "some/embedder", write_bert(tmp_path / "bert"))
    with serving(tiny, allow_downloads=True) as served:
        client = ollama.Client(served.url, trust_env=False)
        statuses = [each.status for each in client.pull("hf.co/some/embedder:latest", stream=True)]
        assert (statuses[0], statuses[-1]) == ("pulling manifest", "success")
        assert [each.model for each in client.list().models] == [served.name, "some/embedder"]
        for name in (None, "text-embedding-3-small"):
            assert served.post("/v1/embeddings", input="a", model=name).json()["model"] == "some/embedder"
        assert served.post("/v1/embeddings", input="a", model=served.name).status_code == 400
        for name, words in (("llama3.2", "Ollama's registry"), ("some/absent", "some/absent")):
            with pytest.raises(ollama.ResponseError, match=words):
                list(client.pull(name, stream=True))
        assert client.delete("some/embedder").status == "success" and len(client.list().models) == 1


def test_a_server_without_downloads_neither_pulls_nor_deletes(tiny_server):
    for method, path in (("POST", "/api/pull"), ("DELETE", "/api/delete")):
        assert "--allow-downloads" in tiny_server.http.request(method, path, json={"model": "a/b"}).json()["error"]


def test_names_are_completed_offered_and_printed_as_json(smol):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    line = {"_SHOAL_COMPLETE": "complete_bash", "COMP_WORDS": "shoal run HuggingFaceTB/SmolLM2-13", "COMP_CWORD": "2"}
    assert shoal(**line).stdout.split() == [name]
    offered = shoal("run")
    assert offered.returncode == 1 and f"{name} " in offered.stderr and "MiniLM" not in offered.stderr
    (listed,) = (each for each in json.loads(shoal("list", "--json").stdout) if each["name"] == name)
    (shown,) = json.loads(shoal("show", name, "--json").stdout)
    assert listed["parameters"] == shown["parameters"] == 134_515_008 and shown["fits"]
