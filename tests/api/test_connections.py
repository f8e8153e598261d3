import time
from contextlib import ExitStack

import pytest

from shoal.api import connections
from tests.support.serving import serving, wait_until

HEAD = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000\r\n\r\n"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)


def rest_of(connection):
    connection.settimeout(20)
    with connection.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize(("sent", "answer"), [(b"", b""), (HEAD[:30], b""), (HEAD + b"{", b"HTTP/1.1 408")])
def test_a_connection_that_stalls_is_dropped(tiny_server, impatient, sent, answer):
    with tiny_server.connect() as connection:
        connection.sendall(sent)
        assert rest_of(connection)[:12] == answer


def test_a_blank_line_after_a_request_does_not_keep_the_connection(tiny_server, impatient):
    with tiny_server.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"
        connection.sendall(b"\r\n")
        assert b"HTTP" not in rest_of(connection)


@pytest.mark.parametrize(
    ("start", "piece"), [(HEAD, b" "), (HEAD[:-2] + b"X: ", b"a" * 100_000)], ids=["slow", "endless"]
)
def test_a_trickle_and_endless_headers_are_dropped(tiny_server, impatient, start, piece):
    with tiny_server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(500):
            connection.sendall(piece)
            time.sleep(0.02)


def test_a_slow_answer_is_not_the_clients_fault(tiny, impatient, monkeypatch):
    with serving(tiny) as served:
        resolve = served.registry.resolve
        monkeypatch.setattr(served.registry, "resolve", lambda *given: time.sleep(0.6) or resolve(*given))
        assert served.post("/tokenize", content="a").status_code == 200


def test_a_shutdown_does_not_wait_for_half_a_body(tiny):
    with serving(tiny) as served, ExitStack() as stack:
        silent, half = (stack.enter_context(served.connect()) for _ in range(2))
        half.sendall(HEAD + b"{")
        wait_until(lambda: served.server._uvicorn.server_state.tasks)
        served.server.stop()
        assert rest_of(silent) == b"" and rest_of(half).startswith(b"HTTP/1.1 503")
