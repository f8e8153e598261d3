"""Real servers on loopback."""

import asyncio
import socket
import ssl
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import openai
import uvicorn.server

from shoal.api.access import Access
from shoal.api.server import HttpServer
from shoal.options import LoadOptions, ServerOptions
from shoal.service.registry import Registry

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # which saves each client from loading the certificate authorities

# uvicorn looks for a stop every 0.1 s, and then sleeps as long again. Hundreds of servers stop in a run.
uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})


def wait_until(condition, seconds=60, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


@dataclass
class RunningServer:
    """A server on a thread of this process, with clients for it."""

    server: HttpServer
    url: str
    registry: Registry
    http: httpx.Client
    openai: openai.OpenAI

    @property
    def name(self):
        return self.registry.served[0]

    @property
    def stats(self):
        return next(runner.stats for runner in self.registry.runners() if runner.name == self.name)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port))

    def post(self, path, **body):
        return self.http.post(path, json=body)


@contextmanager
def serving(*models, access=None, wait=True, allow_downloads=False, max_queue=1024, port=0, is_found=False, **options):
    """`access` has `ServerOptions`, such as `api_keys`. Unless it `is_found`, other tests' commands don't use it."""
    sources = [str(model) for model in models]
    registry = Registry(
        sources,
        LoadOptions(**options),
        allow_downloads=allow_downloads,
        max_queue=max_queue,
        adapter_dir=(access or {}).get("adapter_dir"),
    )
    server = HttpServer(registry, Access(ServerOptions(**access or {})), "127.0.0.1", port)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: not wait or server.started.is_set() or not thread.is_alive(), 300)
        if not is_found:
            server._local.path.unlink(missing_ok=True)
        with (
            httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=_NO_TLS) as http,
            openai.OpenAI(
                base_url=f"{server.url}/v1",
                api_key="none",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(verify=_NO_TLS),
            ) as client,
        ):
            yield RunningServer(server, server.url, registry, http, client)
    finally:
        server.stop()
        thread.join(60)
