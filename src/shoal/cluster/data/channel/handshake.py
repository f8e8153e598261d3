"""How the two ends of a connection prove that they belong to the cluster. The key itself is never sent.

    listener -> a random challenge
    dialler  -> a random challenge, a proof, and the connection's name
    listener -> a proof

Each proof is an HMAC of the sender's role, both challenges and the name, so none is of use on another connection.
"""

import hmac
import secrets
import socket
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shoal.cluster.data.channel.connection import Connection

_CHALLENGE_BYTES = _PROOF_BYTES = 32
_MAX_FRAME_BYTES = 1024
_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class TlsFiles:
    certificate: Path
    key: Path
    authority: Path

    def context(self, protocol: ssl._SSLMethod) -> ssl.SSLContext:
        """Each side demands a certificate from the authority. A dialler also checks that it names the address."""
        context = ssl.SSLContext(protocol)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.load_cert_chain(self.certificate, self.key)
        context.load_verify_locations(self.authority)
        return context


@dataclass(frozen=True)
class Credentials:
    key: bytes = field(repr=False)
    tls: TlsFiles | None = None

    def dialled(self, connected: socket.socket, host: str) -> Connection:
        if self._client:
            connected = self._client.wrap_socket(connected, server_hostname=host, do_handshake_on_connect=False)
        return Connection(connected)

    def accepted(self, connected: socket.socket) -> Connection:
        if self._server:
            connected = self._server.wrap_socket(connected, server_side=True, do_handshake_on_connect=False)
        return Connection(connected)

    def greet(self, connection: Connection, name: str) -> None:
        """The dialler's side."""
        connection.max_frame_bytes = _MAX_FRAME_BYTES
        connection.start_tls(_TIMEOUT_SECONDS)
        theirs, ours = bytes(connection.receive(_TIMEOUT_SECONDS)), secrets.token_bytes(_CHALLENGE_BYTES)
        signed = theirs, ours, name.encode()
        connection.send(ours + self._proof(b"dialler", *signed) + name.encode(), _TIMEOUT_SECONDS)
        self._check(bytes(connection.receive(_TIMEOUT_SECONDS)), b"listener", *signed)
        connection.max_frame_bytes = None

    def answer(self, connection: Connection) -> str:
        """The listener's side. Returns the connection's name."""
        connection.max_frame_bytes = _MAX_FRAME_BYTES
        connection.start_tls(_TIMEOUT_SECONDS)
        connection.send(ours := secrets.token_bytes(_CHALLENGE_BYTES), _TIMEOUT_SECONDS)
        reply = bytes(connection.receive(_TIMEOUT_SECONDS))
        theirs, rest = reply[:_CHALLENGE_BYTES], reply[_CHALLENGE_BYTES:]
        proof, name = rest[:_PROOF_BYTES], rest[_PROOF_BYTES:]
        self._check(proof, b"dialler", ours, theirs, name)
        connection.send(self._proof(b"listener", ours, theirs, name), _TIMEOUT_SECONDS)
        connection.max_frame_bytes = None
        return name.decode()

    @cached_property
    def _client(self) -> ssl.SSLContext | None:
        return self.tls.context(ssl.PROTOCOL_TLS_CLIENT) if self.tls else None

    @cached_property
    def _server(self) -> ssl.SSLContext | None:
        return self.tls.context(ssl.PROTOCOL_TLS_SERVER) if self.tls else None

    def _proof(self, *parts: bytes) -> bytes:
        return hmac.digest(self.key, b",".join(part.hex().encode() for part in parts), "sha256")

    def _check(self, proof: bytes, *parts: bytes) -> None:
        if not hmac.compare_digest(proof, self._proof(*parts)):
            raise ConnectionError("the peer is not of this cluster")
