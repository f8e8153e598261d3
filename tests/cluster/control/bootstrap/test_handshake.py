import json
import socket
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from shoal._errors import ClusterError
from shoal.cluster.control.bootstrap.handshake import (
    TOKEN_VARIABLE,
    HandshakeServer,
    UnreachableError,
    Welcome,
    greet_head,
    read_token,
    token_file,
    versions,
)

TOKEN = "0123456789abcdef"
WELCOME = Welcome("session", "127.0.0.1:1", versions(), tls=False)


@pytest.fixture
def server():
    with closing(HandshakeServer(("127.0.0.1", 0), TOKEN)) as server:
        server.address = "127.0.0.1", server.port
        yield server


def test_only_a_node_with_the_token_is_welcomed(server):
    server.open(WELCOME)
    assert greet_head(server.address, TOKEN) == (WELCOME, "127.0.0.1")
    with pytest.raises(ClusterError, match="has another token"):
        greet_head(server.address, TOKEN[::-1])
    for junk in (b'{"proof": "\\u00e9", "challenge": 1}\n', b"[" * 4000 + b"\n", b"\xff\n", b"{}\n"):
        with socket.create_connection(server.address) as connection:
            connection.sendall(junk)
            assert b"welcome" not in connection.makefile("rb").read()


@pytest.mark.parametrize("name", ["Shoal", "Ray", "Python"])
def test_a_version_mismatch_names_both_versions(server, name):
    server.open(replace(WELCOME, versions=versions() | {name: "0.0"}))
    with pytest.raises(ClusterError, match=f"runs {name} 0.0 and this machine runs {versions()[name]}"):
        greet_head(server.address, TOKEN)


def test_an_impostor_head_never_sees_the_token_and_cannot_replay_the_nodes_proof():
    received = []

    def impersonate_head():
        with listener.accept()[0] as connection, connection.makefile("rwb", buffering=0) as stream:
            stream.write(b'{"shoal": 1, "challenge": "x"}\n')
            received.append(stream.readline())
            stream.write(json.dumps({"welcome": "{}", "proof": json.loads(received[0])["proof"]}).encode() + b"\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        threading.Thread(target=impersonate_head).start()
        with pytest.raises(ClusterError, match="has another token"):
            greet_head(address, TOKEN)
    assert TOKEN.encode() not in received[0]
    with pytest.raises(UnreachableError, match="Connection refused"):
        greet_head(address, TOKEN)


def test_a_generated_token_is_private_and_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(ClusterError, match="has no cluster token"):
        read_token(create=False)
    assert read_token(create=True) == read_token(create=False)
    assert token_file().stat().st_mode & 0o777 == 0o600
    token_file().chmod(0o644)
    with pytest.raises(ClusterError, match="chmod 600"):
        read_token(create=True)
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(ClusterError, match="16 or more"):
        read_token(create=True)
