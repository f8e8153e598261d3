"""The `shoal` command, run in this process."""

import threading
from contextlib import contextmanager

import httpx
from typer.testing import CliRunner

import shoal
from shoal.cli import build_app
from shoal.cli.logs import with_flags
from tests.support.serving import wait_until


def invoke(*arguments, **options):
    """A Shoal error is raised with the message that the command would print."""
    words = list(map(str, arguments))
    try:
        return CliRunner().invoke(build_app(words[:1]), words, catch_exceptions=False, **options)
    except shoal.ShoalError as error:
        error.args = (with_flags(str(error)),)
        raise


@contextmanager
def running(server):
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started.is_set() or not thread.is_alive())
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
            yield http
    finally:
        server.stop()
        thread.join()
