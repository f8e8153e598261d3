"""Fetching pictures, from this test's own server on loopback."""

import gzip
import itertools
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from shoal._errors import RequestError
from shoal.text import picture_source
from shoal.text.picture_source import PictureSource

PICTURE = b"picture" * 100
COMPRESSED = gzip.compress(PICTURE)
ROUTES = {
    "/picture": (200, {}, PICTURE),
    "/compressed": (200, {"Content-Encoding": "gzip"}, COMPRESSED),
    "/truncated": (200, {"Content-Length": "9999"}, PICTURE),
    "/missing": (404, {}, PICTURE),
    "/moved": (302, {"Location": "picture", "Content-Length": "9999"}, b""),  # reading this body would fail
    "/loop": (307, {"Location": "/loop"}, b""),
    "/ftp": (302, {"Location": "ftp://HOST/picture"}, b""),
    "/password": (302, {"Location": "http://user@HOST/picture"}, b""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Accept-Encoding"]))
        status, headers, body = ROUTES["/" + self.path.rpartition("/")[2]]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value.replace("HOST", self.server.host))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host, server.requests = f"127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.001,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, path):
    return PictureSource(f"http://{server.host}{path}").read([server.host], "url")


def test_a_redirect_on_an_allowed_host_is_followed_without_reading_its_body(server):
    assert fetch(server, "/moved") == PICTURE


def test_a_host_that_is_not_allowed_gets_no_request(server):
    with pytest.raises(RequestError, match="add `allow_image_host`"):
        PictureSource(f"http://{server.host}/picture").read(["127.0.0.1"], "url")
    assert not server.requests


def test_a_body_is_never_decompressed(server):
    assert fetch(server, "/compressed") == COMPRESSED
    assert server.requests == [("/compressed", "identity")]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/missing", "HTTP Error 404"),
        ("/truncated", "can't be fetched"),
        ("/pic\0ture", "can't be fetched"),
        ("/loop", "redirects over 10 times"),
        ("/ftp", "only data URLs are read"),
        ("/password", "only data URLs are read"),
    ],
)
def test_a_failed_fetch_is_the_requests_fault(server, path, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        fetch(server, path)
    assert caught.value.setting == "url"


@pytest.mark.parametrize(
    ("name", "value"),
    [("MAX_BYTES", len(PICTURE) - 1), ("time", SimpleNamespace(monotonic=itertools.count(0, 16).__next__))],
    ids=["size", "time"],
)
def test_a_fetch_that_is_too_large_or_too_slow_is_stopped(server, monkeypatch, name, value):
    monkeypatch.setattr(picture_source, name, value)
    with pytest.raises(RequestError, match="it takes over"):
        fetch(server, "/picture")


def test_the_environments_proxy_is_used(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{server.host}")
    assert fetch(server, "/picture") == PICTURE
    assert server.requests[0][0] == f"http://{server.host}/picture"
