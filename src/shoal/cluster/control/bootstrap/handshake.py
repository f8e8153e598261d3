"""The handshake by which a node learns where the head's Ray is. The token itself never travels here.

Each message is a line of JSON. Both sides send a random challenge, and each proof is an HMAC of both:

    head -> {"shoal": 1, "challenge"}
    node -> {"challenge", "proof"}
    head -> {"welcome", "proof"}, where the proof covers the welcome too; or {"refused": true}
"""

import hmac
import io
import json
import secrets
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from shoal._errors import ClusterError

DEFAULT_PORT = 7380

_PROTOCOL = 1
_LONGEST_LINE = 4096
_SECONDS = 3.0

Address = tuple[str, int]


class UnreachableError(ClusterError):
    """Nothing that looks like a head answers; one may later."""


@dataclass(frozen=True)
class Welcome:
    session: str  # changes when the head restarts
    ray_address: str
    versions: dict[str, str]
    tls: bool


def versions() -> dict[str, str]:
    return {"Shoal": version("shoal"), "Ray": version("ray"), "Python": "{}.{}".format(*sys.version_info)}


def check_versions(theirs: dict[str, str], who: str) -> None:
    for name, ours in versions().items():
        if theirs.get(name) != ours:
            raise ClusterError(
                f"{who} runs {name} {theirs.get(name)} and this machine runs {ours}; install the same version on both"
            )


class Door(socketserver.ThreadingTCPServer):
    """Takes its port at once, and answers from when it is opened."""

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
                "check --host, or choose another --cluster-port"
            ) from None
        self.port = self.socket.getsockname()[1]

    def open(self, welcome: Welcome) -> None:
        self._welcome = json.dumps(asdict(welcome))
        threading.Thread(target=self.serve_forever, args=(0.2,), name="shoal-door", daemon=True).start()

    def close(self) -> None:
        if self._welcome:
            self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_SECONDS)
        with suppress(OSError, ValueError), request.makefile("rwb") as link:
            ours = secrets.token_hex(16)
            _send(link, shoal=_PROTOCOL, challenge=ours)
            answer = _receive(link)
            challenges = ours, answer.get("challenge")
            if _matches(answer, _proof(self._token, "node", *challenges)):
                _send(link, welcome=self._welcome, proof=_proof(self._token, "head", *challenges, self._welcome))
            else:
                _send(link, refused=True)


def knock(address: Address, token: str) -> tuple[Welcome, str]:
    """The welcome of a head that has proved that it knows the token, and this machine's address as it sees it."""
    where = f"{address[0]}:{address[1]}"
    try:
        with socket.create_connection(address, _SECONDS) as connection, connection.makefile("rwb") as link:
            greeting, ours = _receive(link), secrets.token_hex(16)
            if "shoal" not in greeting:
                raise ValueError(greeting)
            if greeting["shoal"] != _PROTOCOL:
                raise ClusterError(f"the head at {where} runs another version of Shoal; install the same on both")
            challenges = greeting.get("challenge"), ours
            _send(link, challenge=ours, proof=_proof(token, "node", *challenges))
            answer, own_address = _receive(link), connection.getsockname()[0]
    except (OSError, ValueError) as error:
        reason = error.strerror or error if isinstance(error, OSError) else "what answers there is not a Shoal head"
        raise UnreachableError(
            f"can't reach a head at {where} ({reason}); check that it runs with --cluster and a --host that this "
            "machine can reach, that this is its --cluster-port, and that no firewall is between"
        ) from None
    if not _matches(answer, _proof(token, "head", *challenges, answer.get("welcome"))):
        raise ClusterError(f"the head at {where} has another token; set SHOAL_CLUSTER_TOKEN to the head's")
    fields = json.loads(answer["welcome"])
    check_versions(fields["versions"], f"the head at {where}")
    return Welcome(**fields), own_address


def _proof(token: str, *parts: object) -> str:
    return hmac.new(token.encode(), json.dumps(parts).encode(), "sha256").hexdigest()


def _matches(message: dict[str, Any], proof: str) -> bool:
    return hmac.compare_digest(ascii(message.get("proof")), ascii(proof))


def _send(link: io.BufferedIOBase, **message: object) -> None:
    link.write(json.dumps(message).encode() + b"\n")
    link.flush()


def _receive(link: io.BufferedIOBase) -> dict[str, Any]:
    try:
        message = json.loads(link.readline(_LONGEST_LINE))
    except RecursionError:
        message = None
    if not isinstance(message, dict):
        raise ValueError(message)
    return message
