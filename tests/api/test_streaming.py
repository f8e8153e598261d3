import json
import logging

import pytest

from shoal.api import responses
from shoal.engine.results import Mailbox
from tests.support.serving import serving, wait_until

USER = [{"role": "user", "content": "a"}]


def test_an_event_is_one_line_of_ascii_with_line_feeds():
    assert responses.data_event({"a": "\r\n\u2028"}) == b'data: {"a":"\\r\\n\\u2028"}\n\n'
    assert responses.named_event({"type": "ping"}) == b'event: ping\ndata: {"type":"ping"}\n\n'


@pytest.mark.parametrize(
    ("path", "media_type"),
    [("/v1/chat/completions", "text/event-stream; charset=utf-8"), ("/api/chat", "application/x-ndjson")],
)
def test_a_stream_tells_proxies_not_to_buffer_it(tiny_server, script, path, media_type):
    script("ab")
    headers = tiny_server.post(path, messages=USER, stream=True).headers
    assert [headers[name] for name in ("content-type", "cache-control", "x-accel-buffering")] == [
        media_type,
        "no-cache",
        "no",
    ]


def test_chunks_that_are_ready_together_go_out_in_one_write(tiny_server, script, monkeypatch):
    take_async = Mailbox.take_async

    async def take_everything(mailbox):
        chunks = []
        while more := await take_async(mailbox):
            chunks += more
        return chunks

    monkeypatch.setattr(Mailbox, "take_async", take_everything)
    script("abcdef")
    body = json.dumps({"prompt": "a", "stream": True, "cache_prompt": False})  # or earlier answers would be drafted
    head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    with tiny_server.connect() as connection, connection.makefile("rb") as reader:
        connection.sendall((head + body).encode())
        # In chunked encoding, each write is a line with its size and a line with its bytes.
        _, write, last_size = reader.read().partition(b"\r\n\r\n")[2].split(b"\r\n")[:3]
    assert (write.count(b"data: "), last_size) == (8, b"0")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat"])
def test_a_stream_whose_client_disconnects_is_logged_as_cancelled(tiny, steps, caplog, path):
    with serving(tiny) as served, caplog.at_level(logging.INFO, "shoal.requests"):
        steps.hold()
        with served.http.stream("POST", path, json={"messages": USER, "stream": True}):
            wait_until(lambda: steps.seen)
        wait_until(lambda: path in caplog.text)
        steps.resume()
    (line,) = (record.getMessage() for record in caplog.records if record.name == "shoal.requests")
    assert line.startswith(f"POST {path} 200") and line.endswith("generated=0 outcome=cancelled")


def test_a_stream_in_progress_finishes_when_the_server_stops(tiny, steps, script):
    script("abcdef")
    with serving(tiny) as served:
        steps.hold()
        stream = served.openai.completions.create(model="tiny", prompt="a", stream=True)
        with served.http.stream("GET", "/cluster/events") as endless:
            lines = endless.iter_lines()
            assert next(lines).startswith('data: {"nodes":')
            served.server.stop()
            list(lines)  # this stream ends once the server has begun to shut down
        steps.resume()
        assert "".join(chunk.choices[0].text for chunk in stream) == "abcdef"
