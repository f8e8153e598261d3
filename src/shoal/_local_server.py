"""How a user's commands find that user's own servers, and know them from any other program that has the port.

A server writes its address and a secret to a file that only its user can read. A command has it prove that it knows the
secret, and only then sends the secret and a request, on the same connection.
"""

import hmac
import json
import os
import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from shoal import _host
from shoal._errors import ModelNotFoundError, RequestError, ShoalError

PROOF_PATH = "/local/proof"
_PROOF_SECONDS = 2


def folder() -> Path:
    return _host.home() / "servers" / "1"  # the version of the files' format, and of the routes under /local


def proof(secret: str, challenge: str, client: Sequence[object]) -> str:
    """It covers the client's address and port, so a program in between can't pass on the real server's."""
    return hmac.new(secret.encode(), ascii((challenge, *client[:2])).encode(), "sha256").hexdigest()


class ServerGoneError(ShoalError):
    pass


@dataclass(frozen=True)
class LocalServer:
    host: str
    port: int
    process: int
    secret: str

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def path(self) -> Path:
        return folder() / f"{self.process}-{self.port}.json"

    @contextmanager
    def announced(self) -> Iterator[None]:
        """A server whose SHOAL_HOME can't be written runs without being found."""
        with suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.unlink(missing_ok=True)
            with open(self.path, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                json.dump(asdict(self), file)
        path = self.path
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()

    @staticmethod
    def running() -> Iterator["LocalServer"]:
        """This user's servers that prove themselves, by rising port. Files of those that are dead are deleted."""
        found = []
        for path in folder().glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                if not hasattr(os, "getuid") or path.stat().st_uid == os.getuid():
                    found.append(LocalServer(**json.loads(path.read_bytes())))
        for server in sorted(found, key=lambda each: each.port):
            try:
                server._connect().close()
            except ServerGoneError:
                if not _host.is_running(server.process):
                    with suppress(OSError):
                        server.path.unlink()
            else:
                yield server

    def ask(self, path: str, body: Any = None) -> Any:
        with closing(self.events(path, body)) as events:
            return next(events)

    def events(self, path: str, body: Any = None) -> Generator[Any]:
        """The response's JSON, or that of each event in its stream. Closing this cancels the request."""
        with closing(self._connect()) as connection:
            try:
                data, headers = body and json.dumps(body), {"Authorization": f"Bearer {self.secret}"}
                connection.request("GET" if body is None else "POST", path, data, headers)
                for line in connection.getresponse():
                    if line.strip() and not line.startswith(b":"):
                        yield _checked(json.loads(line.removeprefix(b"data: ")))
            except (OSError, HTTPException, json.JSONDecodeError):
                raise self._gone() from None

    def _connect(self) -> HTTPConnection:
        connection, challenge = HTTPConnection(self.host, self.port, _PROOF_SECONDS), secrets.token_hex(16)
        with suppress(OSError, HTTPException):
            connection.request("GET", f"{PROOF_PATH}?challenge={challenge}")
            expected = proof(self.secret, challenge, connection.sock.getsockname())
            if hmac.compare_digest(connection.getresponse().read(1024), expected.encode()) and connection.sock:
                connection.auto_open = 0  # a new connection might reach another program
                connection.sock.settimeout(None)
                return connection
        connection.close()
        raise self._gone()

    def _gone(self) -> ServerGoneError:
        return ServerGoneError(f"the server at {self.url} has stopped; run the command again")


def _checked(answer: Any) -> Any:
    if isinstance(answer, dict) and isinstance(error := answer.get("error"), dict):
        is_too_long = error.get("type") == "exceed_context_size_error"
        kind = (
            RequestError if is_too_long else {400: RequestError, 404: ModelNotFoundError}.get(error["code"], ShoalError)
        )
        raise kind(error["message"], code="context_length_exceeded" if is_too_long else None)
    return answer
