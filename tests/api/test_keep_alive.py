import json
import threading

import anthropic
import ollama
import openai
import pytest

from shoal.api import responses
from shoal.service.registry import Registry
from tests.support.serving import serving

USER = [{"role": "user", "content": "a"}]


def _anthropic(served, **more):
    client = anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0)
    with client, client.messages.stream(model="tiny", messages=USER, max_tokens=9, extra_body=more) as stream:
        return stream.get_final_text()


def _responses(served, **more):
    with served.openai.responses.stream(model="tiny", input="a", extra_body=more) as stream:
        return stream.get_final_response().output_text


def _chat(served, **more):
    with served.openai.chat.completions.stream(model="tiny", messages=USER, extra_body=more) as stream:
        return stream.get_final_completion().choices[0].message.content


def _completions(served, **more):
    stream = served.openai.completions.create(model="tiny", prompt="a", stream=True, extra_body=more)
    return "".join(chunk.choices[0].text for chunk in stream)


def _ollama_chat(served, **more):
    parts = ollama.Client(served.url).chat("tiny", USER, stream=True, options=more)
    return "".join(part.message.content for part in parts)


def _ollama_generate(served, **more):
    return "".join(part.response for part in ollama.Client(served.url).generate("tiny", "a", stream=True, options=more))


CLIENTS = [_anthropic, _responses, _chat, _completions, _ollama_chat, _ollama_generate]


@pytest.fixture
def pings(monkeypatch):
    """A semaphore that each keep-alive releases. They come every few milliseconds."""
    written, write = threading.Semaphore(0), responses.KeepAlive._write

    async def counted(self, body):
        await write(self, body)
        written.release()

    monkeypatch.setattr(responses, "INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(responses.KeepAlive, "_write", counted)
    return written


def _wait_for_more(pings):
    while pings.acquire(blocking=False):
        pass
    assert pings.acquire(timeout=30) and pings.acquire(timeout=30)


@pytest.fixture
def slow_start(pings, monkeypatch):
    """No route gets its model before keep-alives have gone out."""
    resolve = Registry.resolve
    monkeypatch.setattr(Registry, "resolve", lambda *given: _wait_for_more(pings) or resolve(*given))


@pytest.mark.parametrize("ask", CLIENTS)
def test_each_client_reads_through_keep_alives_before_and_between_tokens(
    tiny_server, script, steps, pings, slow_start, ask
):
    script("abc")
    steps.check = lambda spans: _wait_for_more(pings)
    assert ask(tiny_server) == "abc"


@pytest.mark.parametrize("ask", CLIENTS)
def test_each_client_raises_an_error_that_comes_after_a_keep_alive(tiny_server, slow_start, ask):
    with pytest.raises((anthropic.APIError, openai.APIError, ollama.ResponseError), match="top_p"):
        ask(tiny_server, top_p=7)


def test_a_response_that_fails_after_a_keep_alive_has_the_error_s_code(tiny_server, slow_start):
    failed = tiny_server.post("/v1/responses", input="a" * 2000, stream=True).text.split("data: ")[-1]
    assert json.loads(failed)["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "first"),
    [("/v1/chat/completions", ": ping"), ("/v1/messages", "event: ping"), ("/api/chat", '{"model":"tiny"')],
)
def test_keep_alives_come_while_a_model_loads(tiny, pings, monkeypatch, path, first):
    may_load, load = threading.Event(), Registry._load
    monkeypatch.setattr(Registry, "_load", lambda *given: may_load.wait(60) and load(*given))
    body = {"model": "tiny", "messages": USER, "max_tokens": 1, "options": {"num_predict": 1}, "stream": True}
    with serving(tiny, wait=False) as served, served.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith(first) and response.headers["x-accel-buffering"] == "no"
        may_load.set()
        assert ("max_tokens" if path == "/v1/messages" else "length") in "".join(lines)


def test_ollama_streams_by_default_and_its_answer_to_a_load_ends_the_stream(tiny_server, slow_start):
    lines = tiny_server.post("/api/generate", model="tiny").text.splitlines()
    assert '"done":false' in lines[0] and '"done_reason":"load"' in lines[-1]


def test_a_response_that_is_not_streamed_gets_no_keep_alive(tiny_server, pings, steps):
    steps.check = lambda spans: pings.acquire(timeout=0.05)
    assert tiny_server.post("/completion", prompt="a", n_predict=1).json()["stop"]
    assert tiny_server.post("/api/generate", prompt="a", stream=False, options={"num_predict": 1}).json()["done"]
