"""shoal run"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shoal._errors import RequestError, ShoalError
from shoal.cli.flags import (
    Flags,
    decode_input,
    model_argument,
    only_adapter,
    prompt_or_file,
    with_option_flags,
)
from shoal.cli.prompts import Answers, Attachments, SpeedMeter, print_answers
from shoal.cli.served import HostedCopy
from shoal.options import ChatOptions, LoadOptions, ModelOptions, mentions
from shoal.options.sampling import Sampling

log = logging.getLogger(__name__)


@with_option_flags
def run(
    sampling: Annotated[Sampling, Flags()],
    chat: Annotated[ChatOptions, Flags()],
    options: Annotated[ModelOptions, Flags()],
    model: Annotated[str | None, model_argument("[MODEL]")] = None,
    prompts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", help="`-` is standard input.")] = None,
    system: Annotated[str | None, Option(help="A system message; or a file of it.")] = None,
    image: Annotated[list[Path] | None, Option(help="A picture for each prompt to ask about. Repeatable.")] = None,
    attach: Annotated[
        list[str] | None,
        Option(
            metavar="PATH", help="A PDF or a text file for each prompt to ask about; `-` is standard input. Repeatable."
        ),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    no_history: Annotated[bool, Option("--no-history", help="Save nothing that is typed in a chat.")] = False,
    local: Annotated[bool, Option("--local", help="Load the model here, even if your server has it.")] = False,
) -> None:
    """Answer one prompt, several at once or standard input; with none, chat. With no model, choose one.

    If a server of yours is running, it answers, unless it can't honour a loading flag.

    \b
    shoal run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" "Name a fish."
    cat question.txt | shoal run model.gguf --temperature 0
    git diff | shoal run model.gguf "Write a commit message." --attach -
    shoal run HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image photo.jpg
    """
    if model is None:
        from shoal.cli.offer import choose_model

        model = choose_model(options)
    adapter, files = only_adapter(LoadOptions.taken_from(options), "run"), attach or []
    texts = prompts or ([] if sys.stdin.isatty() else ["-"])
    if "-" in files and (not texts or "-" in texts):
        raise RequestError("--attach - takes standard input, so give the prompt as an argument")
    piped = _read_input() if "-" in texts else ""
    texts = [piped if text == "-" else text for text in texts]
    if raw and (system is not None or image or options.chat_template or not texts):
        raise RequestError("--raw needs a prompt, and can't be used with --system, --image or --chat-template")
    if raw and (unused := chat.chat_options()):
        raise RequestError(f"--raw uses no chat template; leave out {mentions(unused)}")
    system, attachments = prompt_or_file("system", system), Attachments(files, image or ())
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with _opened(model, options, sampling, chat, adapter, local=local) as (stream, has_template):
        if not texts:
            # prompt_toolkit and Rich are slow to import, and only a chat needs them.
            from shoal.cli.chat import Chat, Editor

            editor = Editor(saves_history=not no_history)
            return Chat(lambda messages: stream([messages]), editor, system, attachments).run()
        opening = [] if system is None else [{"role": "system", "content": system}]
        # A model with no template can only continue text.
        plain = raw or not (opening or image or has_template)
        batch = [attachments.plain(text) if plain else [*opening, attachments.message(text)] for text in texts]
        speed = SpeedMeter(stream(batch))
        print_answers(speed, len(batch))
        print(speed, file=sys.stderr)


@contextmanager
def _opened(
    model: str, options: ModelOptions, sampling: Sampling, chat: ChatOptions, adapter: str | None, *, local: bool
) -> Iterator[tuple[Callable[[list[Any]], Answers], bool]]:
    """A function that streams the answers to some prompts, and whether the model has a chat template."""
    if not local and (hosted := HostedCopy.find(model, options)):
        log.info("%s is on the server at %s", hosted.name, hosted.server.url)
        yield partial(hosted.stream, sampling=sampling, chat=chat), hosted.has_template
        return
    from shoal.engine.request import check_purpose
    from shoal.library.engine import Engine

    with Engine(model, **options.given()) as engine:
        check_purpose(loaded := engine._runner.model, "generate")
        settings: dict[str, Any] = {
            "think": chat.effort_or_switch,
            "chat_template_kwargs": chat.chat_template_kwargs,
            "adapter": adapter,
        }
        yield partial(engine.stream, sampling=sampling, **settings), bool(loaded.vocabulary.config.templates)


def _read_input() -> str:
    text = decode_input(sys.stdin.buffer.read(), "standard input")
    if not text.strip():
        raise ShoalError("standard input is empty; give a prompt, or run in a terminal to chat")
    return text.removesuffix("\n").removesuffix("\r")
