"""A server with named keys. Each key is its name and "-key"."""

from contextlib import contextmanager
from copy import copy

from tests.support.serving import serving

KEYS = {"api_keys": [f"{name}={name}-key" for name in ("ann", "bob", "root")], "admin_keys": ["root"]}


@contextmanager
def team(*models, access=None, **options):
    """Yields the server as ann, as bob and as root, who is an admin."""
    with serving(*models, access=KEYS | (access or {}), **options) as served:
        yield [as_key(served, f"{name}-key") for name in ("ann", "bob", "root")]


def as_key(served, key):
    own = copy(served)
    own.http, own.openai = copy(served.http), served.openai.with_options(api_key=key)
    own.http.headers = {"x-api-key": key}
    return own
