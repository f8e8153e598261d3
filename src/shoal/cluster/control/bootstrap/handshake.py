"""The cluster's token, and the handshake by which a node proves that it knows the token and learns Ray's address.

Whoever has the token can run code on every node. The handshake never sends it. Each message is a line of JSON. Both
sides send a random challenge, and each proof is an HMAC of both:

    head -> {"shoal": 1, "challenge"}
    node -> {"challenge", "proof"}
    head -> {"welcome", "proof"}, where the proof covers the welcome too; or {"refused": true}
"""

import hmac
import io
import json
import os
import secrets
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shoal import _host
from shoal._errors import ClusterError
from shoal.backends.cpu import NUMERICS_VERSION
from shoal.cluster.data.channel import Address

TOKEN_VARIABLE = "SHOAL_CLUSTER_TOKEN"

_MIN_CHARS = 16
_PROTOCOL = 1
_MAX_LINE_BYTES = 4096
_TIMEOUT_SECONDS = 3.0


def token_file() -> Path:
    return _host.home() / "cluster-token"


def read_token(*, create: bool) -> str:
    """Read the token from the environment, or else from the token file. With `create`, a missing file is generated."""
    path, source = token_file(), TOKEN_VARIABLE
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(secrets.token_hex(32) + "\n")
        if not path.exists():
            raise ClusterError(
                f"this machine has no cluster token; set {TOKEN_VARIABLE} to the head's, or copy it to {path}"
            )
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise ClusterError(f"other users can read the cluster token; run `chmod 600 {path}`")
        token, source = path.read_text(errors="replace").strip(), str(path)
    if len(token) < _MIN_CHARS or not (token.isascii() and token.isprintable()):
        raise ClusterError(
            f"the token in {source} must be {_MIN_CHARS} or more ASCII characters; make one with `openssl rand -hex 32`"
        )
    return token


class UnreachableError(ClusterError):
    """No head answered. A retry may succeed."""


@dataclass(frozen=True)
class Welcome:
    """What the head tells a node that has proved that it knows the token."""

    session: str  # changes when the head restarts
    ray_address: str
    versions: dict[str, str]
    tls: bool


@cache
def versions() -> dict[str, str]:
    return {
        "Shoal": version("shoal"),
        "Shoal's numerics version": str(NUMERICS_VERSION),
        "Ray": version("ray"),
        "Python": "{}.{}".format(*sys.version_info),
    }


def check_versions(theirs: dict[str, str], peer: str) -> None:
    for name, ours in versions().items():
        if theirs.get(name) != ours:
            raise ClusterError(
                f"{peer} runs {name} {theirs.get(name)} and this machine runs {ours}; install the same version on both"
            )


class HandshakeServer(socketserver.ThreadingTCPServer):
    """The head's side. It binds its port at once, and starts answering when `open` is called."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False

    def __init__(self, address: Address, token: str) -> None:
        self._token = token
        self._welcome: str | None = None
        try:
            super().__init__(address, socketserver.BaseRequestHandler)
        except OSError as error:
            raise ClusterError(
                f"can't listen for nodes on {address[0]} port {address[1]} ({error.strerror}); "
                "check `host`, or choose another `cluster_port`",
                "cluster_port",
            ) from None
        self.port = self.socket.getsockname()[1]

    def open(self, welcome: Welcome) -> None:
        self._welcome = json.dumps(asdict(welcome))
        threading.Thread(target=self.serve_forever, args=(0.2,), name="shoal-handshake", daemon=True).start()

    def close(self) -> None:
        if self._welcome:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # on Linux this wakes `serve_forever` before its next poll
            self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_TIMEOUT_SECONDS)
        with suppress(OSError, ValueError), request.makefile("rwb") as stream:
            ours = secrets.token_hex(16)
            _send(stream, shoal=_PROTOCOL, challenge=ours)
            answer = _receive(stream)
            challenges = ours, answer.get("challenge")
            if _has_proof(answer, _proof(self._token, "node", *challenges)):
                _send(stream, welcome=self._welcome, proof=_proof(self._token, "head", *challenges, self._welcome))
            else:
                _send(stream, refused=True)


def greet_head(address: Address, token: str) -> tuple[Welcome, str]:
    """The node's side. Returns the authenticated head's welcome, and this machine's address on that connection."""
    where = f"{address[0]}:{address[1]}"
    try:
        with socket.create_connection(address, _TIMEOUT_SECONDS) as connection, connection.makefile("rwb") as stream:
            greeting, ours = _receive(stream), secrets.token_hex(16)
            if "shoal" not in greeting:
                raise ValueError(greeting)
            if greeting["shoal"] != _PROTOCOL:
                raise ClusterError(f"the head at {where} runs another version of Shoal; install the same on both")
            challenges = greeting.get("challenge"), ours
            _send(stream, challenge=ours, proof=_proof(token, "node", *challenges))
            answer, own_address = _receive(stream), connection.getsockname()[0]
    except (OSError, ValueError) as error:
        reason = (error.strerror or error) if isinstance(error, OSError) else "the server there is not a Shoal head"
        raise UnreachableError(
            f"can't reach a head at {where} ({reason}); check that it runs with `cluster` and a `host` that this "
            "machine can reach, that this is its `cluster_port`, and that no firewall is in the way"
        ) from None
    if not _has_proof(answer, _proof(token, "head", *challenges, answer.get("welcome"))):
        raise ClusterError(f"the head at {where} has another token; set {TOKEN_VARIABLE} to the head's")
    fields = json.loads(answer["welcome"])
    check_versions(fields["versions"], f"the head at {where}")
    return Welcome(**fields), own_address


def _proof(token: str, *parts: object) -> str:
    return hmac.new(token.encode(), json.dumps(parts).encode(), "sha256").hexdigest()


def _has_proof(message: dict[str, Any], proof: str) -> bool:
    return hmac.compare_digest(ascii(message.get("proof")), ascii(proof))


def _send(stream: io.BufferedIOBase, **message: object) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def _receive(stream: io.BufferedIOBase) -> dict[str, Any]:
    try:
        message = json.loads(stream.readline(_MAX_LINE_BYTES))
    except RecursionError:
        message = None
    if not isinstance(message, dict):
        raise ValueError(message)
    return message
