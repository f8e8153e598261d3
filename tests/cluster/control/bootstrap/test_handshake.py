import json
import socket
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from shoal._errors import ClusterError
from shoal.cluster import secret
from shoal.cluster.control.bootstrap.handshake import Door, UnreachableError, Welcome, knock, versions

TOKEN = "0123456789abcdef"
WELCOME = Welcome("session", "127.0.0.1:1", versions(), tls=False)


@pytest.fixture
def door():
    with closing(Door(("127.0.0.1", 0), TOKEN)) as door:
        door.address = "127.0.0.1", door.port
        yield door


def test_only_a_node_with_the_token_is_welcomed(door):
    door.open(WELCOME)
    assert knock(door.address, TOKEN) == (WELCOME, "127.0.0.1")
    with pytest.raises(ClusterError, match="has another token"):
        knock(door.address, TOKEN[::-1])
    for junk in (b'{"proof": "\\u00e9", "challenge": 1}\n', b"[" * 4000 + b"\n", b"\xff\n", b"{}\n"):
        with socket.create_connection(door.address) as connection:
            connection.sendall(junk)
            assert b"welcome" not in connection.makefile("rb").read()


@pytest.mark.parametrize("name", ["Shoal", "Ray", "Python"])
def test_a_version_mismatch_names_both_versions(door, name):
    door.open(replace(WELCOME, versions=versions() | {name: "0.0"}))
    with pytest.raises(ClusterError, match=f"runs {name} 0.0 and this machine runs {versions()[name]}"):
        knock(door.address, TOKEN)


def test_a_false_head_learns_nothing_and_is_not_believed_even_if_it_returns_the_nodes_own_proof():
    heard = []

    def pretend():
        with listener.accept()[0] as connection, connection.makefile("rwb", buffering=0) as link:
            link.write(b'{"shoal": 1, "challenge": "x"}\n')
            heard.append(link.readline())
            link.write(json.dumps({"welcome": "{}", "proof": json.loads(heard[0])["proof"]}).encode() + b"\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        threading.Thread(target=pretend).start()
        with pytest.raises(ClusterError, match="has another token"):
            knock(address, TOKEN)
    assert TOKEN.encode() not in heard[0]
    with pytest.raises(UnreachableError, match="Connection refused"):
        knock(address, TOKEN)


def test_a_generated_token_is_private_and_lasts(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.delenv(secret.VARIABLE, raising=False)
    with pytest.raises(ClusterError, match="has no cluster token"):
        secret.read_token(create=False)
    assert secret.read_token(create=True) == secret.read_token(create=False)
    assert secret.token_file().stat().st_mode & 0o777 == 0o600
    secret.token_file().chmod(0o644)
    with pytest.raises(ClusterError, match="chmod 600"):
        secret.read_token(create=True)
    monkeypatch.setenv(secret.VARIABLE, "short")
    with pytest.raises(ClusterError, match="16 or more"):
        secret.read_token(create=True)
