"""The real Open WebUI, set up as the manual says: `python -m tests.support.open_webui PATH/TO/open-webui`.

It and the server run in a network namespace with only loopback. Models come from the local cache and a stand-in hub.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from benchmarks.support.server import serve
from shoal.checkpoints.locate import locate
from tests.support.documents import REPORT, pdf
from tests.support.hub import Hub
from tests.support.models import MINILM, SMOL
from tests.support.network import ROOT, isolated
from tests.support.serving import wait_until

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def manuals_settings(url):
    script = re.search(r"## Open WebUI.*?```sh\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[1]
    words = shlex.split(script.replace("\\\n", "").replace("http://127.0.0.1:8080", url))
    return dict(word.split("=", 1) for word in words if re.match("[A-Z_]+=", word))


def use(client):
    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    def chat(text, **more):
        body = {"model": MODEL, "messages": [{"role": "user", "content": text}], "params": {"temperature": 0}}
        answer = client.post("/api/chat/completions", json=body | more).raise_for_status().json()
        print(text, answer["choices"][0]["message"]["content"][:200])
        return answer["choices"][0]["message"]["content"]

    def models():
        return [each["id"] for each in client.get("/api/models?refresh=true").raise_for_status().json()["data"]]

    wait_until(is_up, 300, 0.5)
    user = {"name": "Test", "email": "test@example.com", "password": "a-made-up-password"}
    client.headers["Authorization"] = f"Bearer {client.post('/api/v1/auths/signup', json=user).json()['token']}"
    assert MODEL in models() and SMOL not in models()
    assert "Paris" in chat("What is the capital of France?")
    lines = client.post("/ollama/api/pull/0", json={"name": SMOL}).raise_for_status().text.splitlines()
    assert json.loads(lines[-1]) == {"status": "success"}
    wait_until(lambda: SMOL in models(), 20, 0.5)
    assert "Paris" in chat("What is the capital of France?", model=SMOL)
    client.request("DELETE", "/ollama/api/delete/0", json={"name": SMOL}).raise_for_status()
    wait_until(lambda: SMOL not in models(), 20, 0.5)
    upload = {"file": ("report.pdf", pdf(*REPORT), "application/pdf")}
    file = client.post("/api/v1/files/?process_in_background=false", files=upload).raise_for_status().json()
    assert "Silver Darling" in chat("What is the name of the club's boat?", files=[{"type": "file", "id": file["id"]}])


def main_isolated(program, *paths):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this without --isolated"
    with tempfile.TemporaryDirectory() as folder, Hub() as hub:
        *cached, pulled = map(Path, paths)
        hub.repositories[SMOL] = {each.name: each.read_bytes() for each in pulled.iterdir() if each.is_file()}
        (cache := Path(folder, "hub")).mkdir()
        for repository in (each.parents[1] for each in cached):
            (cache / repository.name).symlink_to(repository)
        os.environ |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache)}
        with serve(MODEL, MINILM, "--allow-downloads") as server, Path(folder, "log").open("w+") as log:
            own = {"HOME": folder, "DATA_DIR": folder, "PATH": os.defpath, "OFFLINE_MODE": "true"}
            command, variables = (
                [program, "serve", "--host", "127.0.0.1", "--port", "3000"],
                manuals_settings(server.url),
            )
            with subprocess.Popen(command, env=own | variables, cwd=folder, stdout=log, stderr=log) as process:
                try:
                    use(httpx.Client(base_url="http://127.0.0.1:3000", timeout=300, trust_env=False))
                except Exception:
                    print(Path(folder, "log").read_text()[-3000:], server.log.read_text()[-2000:])
                    raise
                finally:
                    process.terminate()
                    hub.shutdown()


def main(program):
    with ExitStack() as stack:
        inner = [sys.executable, "-m", "tests.support.open_webui", "--isolated", Path(program).absolute()]
        return subprocess.run(
            [*isolated(stack).enter, *inner, *map(locate, (MODEL, MINILM, SMOL))], cwd=ROOT
        ).returncode


if __name__ == "__main__":
    sys.exit(main_isolated(*sys.argv[2:]) if sys.argv[1] == "--isolated" else main(*sys.argv[1:]))
