"""A model in one of the user's own servers, for the commands that would otherwise load a copy of it."""

import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._errors import ModelNotFoundError, ShoalError
from shoal._local_server import LocalServer, ServerGoneError
from shoal.cli.prompts import AnswerPiece
from shoal.options import ChatOptions, ModelOptions
from shoal.options.sampling import Sampling, changed_sampling

log = logging.getLogger(__name__)


def wanted(model: str | None) -> dict[str, Any]:
    """A model's name as /local/load takes it. A path means nothing in the server's own folder, so it is made whole."""
    path = Path(model).expanduser() if model else None
    return {"name": model, "path": str(path.resolve()) if path and path.exists() else None}


@dataclass(frozen=True)
class HostedCopy:
    server: LocalServer
    name: str
    context: int
    has_template: bool
    needs_key: bool

    @staticmethod
    def find(model: str | None, options: ModelOptions) -> "HostedCopy | None":
        """Have a server load the model with these options, if it hasn't yet. One that has it loaded is asked first."""
        if options.adapters:
            return None
        if len(servers := list(LocalServer.running())) > 1:
            servers.sort(key=lambda each: not _has_loaded(each, model))
        for server in servers:
            try:
                return HostedCopy(server, **server.ask("/local/load", wanted(model) | {"options": options.given()}))
            except ModelNotFoundError:
                continue
            except ShoalError as error:
                log.info("the server at %s is not used: %s", server.url, error)
        return None

    def stream(self, prompts: Sequence[Any], sampling: Sampling, chat: ChatOptions) -> Generator[AnswerPiece]:
        body = {"model": self.name, "prompts": prompts, "sampling": changed_sampling(sampling), "chat": chat.given()}
        unfinished = len(prompts)
        for event in self.server.events("/local/run", body):
            unfinished -= event["finish_reason"] is not None
            yield AnswerPiece(**event)
        if unfinished:
            raise ServerGoneError(f"the server at {self.server.url} stopped before the answer's end; run it again")


def _has_loaded(server: LocalServer, model: str | None) -> bool:
    try:
        names = (each["name"].casefold() for each in server.ask("/api/ps")["models"])
        return any(Path(model or "").stem.casefold() in name for name in names)
    except ShoalError:
        return False
