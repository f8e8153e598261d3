import signal

import pytest

from shoal.api.server import HttpServer
from shoal.cli import serve
from tests.support.commands import invoke


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Runs `shoal serve` with this file, as far as a server that is ready to run."""
    servers, path = [], tmp_path / "shoal.toml"
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(serve, "tune_interpreter", lambda: None)
    monkeypatch.setenv("SHOAL_PORT", "0")

    def configure(text, *arguments):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        with monkeypatch.context() as patch:
            patch.setattr(HttpServer, "run", lambda server: servers.append(server))
            invoke("serve", "--config", path, *arguments)
        return servers[-1]

    yield configure
    for server in servers:
        server._socket.close()
