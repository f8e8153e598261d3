"""The `shoal` command, run in this process."""

from typer.testing import CliRunner

import shoal
from shoal.cli import build_app
from shoal.cli.logs import with_flags


def invoke(*arguments, **options):
    """A Shoal error is raised with the message that the command would print."""
    words = list(map(str, arguments))
    try:
        return CliRunner().invoke(build_app(words[:1]), words, catch_exceptions=False, **options)
    except shoal.ShoalError as error:
        error.args = (with_flags(str(error)),)
        raise
