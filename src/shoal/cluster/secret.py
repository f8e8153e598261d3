"""The cluster's token. Whoever has it can run code on every node."""

import os
import secrets
from pathlib import Path

from shoal import _host
from shoal._errors import ClusterError

VARIABLE = "SHOAL_CLUSTER_TOKEN"

_MIN_CHARS = 16


def token_file() -> Path:
    return _host.home() / "cluster-token"


def read_token(*, create: bool) -> str:
    """From the environment, or else from the token file, which `create` generates if it is missing."""
    path, source = token_file(), VARIABLE
    if not (token := os.environ.get(VARIABLE, "").strip()):
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(secrets.token_hex(32) + "\n")
        if not path.exists():
            raise ClusterError(f"this machine has no cluster token; set {VARIABLE} to the head's, or copy it to {path}")
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise ClusterError(f"other users can read the cluster token; run `chmod 600 {path}`")
        token, source = path.read_text(errors="replace").strip(), str(path)
    if len(token) < _MIN_CHARS or not (token.isascii() and token.isprintable()):
        raise ClusterError(
            f"the token in {source} must be {_MIN_CHARS} or more ASCII characters; make one with `openssl rand -hex 32`"
        )
    return token
