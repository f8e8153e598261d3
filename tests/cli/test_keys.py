"""API keys in `shoal serve`: what stops its start, how they change while it runs, and its log."""

import json
import re
import socket
import subprocess
import sys
import threading
from datetime import datetime

import httpx
import pytest

import shoal
from tests.support import batches
from tests.support.commands import running
from tests.support.serving import wait_until


@pytest.mark.parametrize(
    ("text", "variables", "problem"),
    [
        ('[api-keys]\nann = "SECRET"\nidle-timeout = "30m"', {}, "has idle-timeout, .* above the first table"),
        ('[api-keys]\nann = "SECRET"\napi_key = "SECRET2"', {}, "has api_key, "),
        ('[api-keys]\nann = "SECRET"\nport = 1', {}, "has port, "),
        ('api-key = "SECRET"\n[key-max-requests]\nmax-queue = 1', {}, "has max-queue, "),
        ("[api-keys]", {}, "has no key in it"),
        ("api-keys = []", {}, "has no key in it"),
        ('[api-keys]\nann = "SECRET"', {"SHOAL_API_KEYS": " "}, "SHOAL_API_KEYS is blank"),
        ('[api-keys]\nann = "SECRET"', {"SHOAL_API_KEYS": ","}, "SHOAL_API_KEYS is blank"),
        ('api-key = "SECRET"', {"SHOAL_API_KEY": " "}, "--api-key is empty"),
        ('admin-keys = ["SECRET"]\n[api-keys]\nann = "SECRET"', {}, "--admin-keys names no API key; the names are ann"),
        ('api-key = "SECRET"\nkey-max-requests = {bob = 1}', {}, "--key-max-requests names no API key"),
        ('api-key = "SECRET"\nkey-max-requests = 0', {}, "1 or more"),
        ('api-key = "SECRET"', {"SHOAL_KEY_TOKENS_PER_MINUTE": "1k"}, "1 or more"),
        ("key-max-requests = 4", {}, "needs a key"),
    ],
)
def test_keys_that_are_not_as_meant_stop_the_start(configure, monkeypatch, text, variables, problem):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(shoal.ShoalError, match=problem) as refusal:
        configure(text)
    assert "SECRET" not in str(refusal.value)


def test_a_short_key_is_refused_where_a_network_can_reach_the_server(configure, monkeypatch):
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 1))  # it stays on loopback
    with pytest.raises(shoal.ShoalError, match="named bob is too short"):
        configure('[api-keys]\nann = "twelve chars"\nbob = "eleven char"')
    assert configure('api-key = "twelve chars"')


def test_keys_change_with_the_file_and_authentication_never_goes_off(configure, tiny, home, tmp_path, caplog, steps):
    ann, bob = '[api-keys]\nann = "a"\n', 'bob = "b"\n'
    with running(configure(ann, tiny)) as http:

        def statuses(text, path="/v1/models"):
            (tmp_path / "shoal.toml").write_text(text)
            return [http.get(path, headers={"x-api-key": key}).status_code for key in ("a", "b", "")]

        assert statuses(ann) == [200, 401, 401]
        assert statuses("key-max-requests = {bob = 3}\n" + ann + bob) == [200, 200, 401]
        http.headers["x-api-key"] = "b"
        steps.hold()
        file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": batches.request_line("1").encode()})
        batch = http.post("/dashboard/batches", json={"input_file_id": file.json()["id"]}).json()["id"]
        wait_until(lambda: steps.seen)

        assert statuses("[api-keys") == [200, 200, 401] and "stay as they were" in caplog.text
        # Neither another setting's fault nor a name that is left over holds up a revocation.
        assert statuses('admin-keys = ["bob"]\nctx-size = "x"\n' + ann) == [200, 401, 401]
        assert statuses(ann, f"/v1/batches/{batch}") == [404, 401, 401]
        assert http.post("/dashboard/models/unload", json={"name": "x"}, headers={"x-api-key": "a"}).status_code == 403
        assert statuses("") == [401, 401, 401]
        wait_until(lambda: not any(each.name == "shoal-job" for each in threading.enumerate()))
        steps.resume()

        assert statuses(ann + 'bob = "new"') == [200, 401, 401]
        http.headers["x-api-key"] = "new"
        wait_until(lambda: http.get(f"/v1/batches/{batch}").json()["request_counts"]["completed"] == 1, pause=0.05)


@pytest.mark.parametrize("format", ["text", "json"])
def test_the_log_has_the_time_and_can_be_json(tiny, home, format):
    command = [sys.executable, "-m", "shoal", "serve", tiny, "--port", "0", "--api-key", "k", "--log-format", format]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not lines or "serving on" not in lines[-1]:
                lines.append(next(process.stderr))
            url, headers = re.search(r"http://[\d.:]+", lines[-1])[0], {"x-api-key": "k", "x-request-id": "r1"}
            with httpx.Client(base_url=url, headers=headers, trust_env=False) as http:
                rows = "\n".join([batches.request_line("SECRET")] * 2).encode()  # a repeated id gets a warning
                file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": rows}).json()
                http.post("/dashboard/batches", json={"input_file_id": file["id"]})
                http.post("/v1/completions", json={"prompt": "a" * 2000})
            lines += [next(process.stderr) for _ in range(3)]
        finally:
            process.kill()
    assert "SECRET" not in "".join(lines) and "raise --ctx-size" in lines[-1]
    if format == "json":
        *_, last = entries = list(map(json.loads, lines))
        assert all(datetime.fromisoformat(each["time"]).tzinfo and each["level"] for each in entries)
        assert last.items() >= {"id": "r1", "key": "default", "status": 400, "error": "context_length_exceeded"}.items()
    else:
        time, rest = lines[-1].split(" ", 1)
        assert datetime.fromisoformat(time) and re.match(r"POST /v1/completions 400 \S+ id=r1 key=default error=", rest)
