"""shoal run"""

import re
import sys
import time
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shoal._errors import ContextError, RequestError, ShoalError
from shoal.cli import flags
from shoal.cli.flag_groups import with_flag_groups
from shoal.engine.engine import Engine, Prompt
from shoal.engine.hosting.adapter_loading import only_adapter
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.results import Chunk
from shoal.text.pictures.sources import data_url

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_flag_groups(sampling=flags.sampling, options=flags.loading)
def run(
    sampling: Sampling,
    options: LoadOptions,
    model: flags.Model,
    prompts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", help="`-` is standard input.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    image: Annotated[list[Path] | None, Option(help="A picture for each prompt to ask about. Repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
) -> None:
    """Answer one prompt, several at once or standard input; with none, chat.

    \b
    shoal run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" "Name a fish."
    cat question.txt | shoal run model.gguf --temperature 0
    shoal run HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image photo.jpg
    """
    adapter = only_adapter(options.adapters, "run")
    texts = prompts or ([] if sys.stdin.isatty() else ["-"])
    piped = _read_input() if "-" in texts else ""
    texts = [piped if text == "-" else text for text in texts]
    if raw and (system is not None or image or options.chat_template or not texts):
        raise RequestError("--raw needs a prompt, and can't be used with --system, --image or --chat-template")
    pictures = [
        {"type": "image_url", "image_url": data_url(b64encode(path.read_bytes()).decode())} for path in image or ()
    ]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # The other options are a server's alone.
    loading = {name: value for name, value in asdict(options).items() if name in signature(Engine).parameters}
    with Engine(model, **loading) as engine:
        system_messages = [] if system is None else [{"role": "system", "content": system}]
        if not texts:
            return _chat(engine, system_messages, pictures, sampling, adapter)
        # A model with no template can only continue text.
        plain = raw or not (system_messages or pictures or engine._runner.model.vocabulary.config.templates)
        batch: list[Prompt] = [text if plain else [*system_messages, _user_message(text, pictures)] for text in texts]
        _print_answers(engine.stream(batch, sampling, adapter=adapter), len(batch))


def _user_message(text: str, pictures: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}


def _read_input() -> str:
    text = flags.decode_input(sys.stdin.buffer.read(), "standard input")
    if not text.strip():
        raise ShoalError("standard input is empty; give a prompt, or run in a terminal to chat")
    return text.removesuffix("\n").removesuffix("\r")


def _write(text: str) -> None:
    # A model's text must not send escape sequences to the terminal.
    print(_CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _print_answers(chunks: Iterable[Chunk], count: int) -> list[str]:
    """Print the answers in order, an empty line apart. The earliest streams while later ones are buffered."""
    answers, ended = [""] * count, set[int]()
    current = shown = tokens = 0
    started_at = time.perf_counter()
    for chunk in chunks:
        answers[chunk.index] += chunk.text
        tokens += len(chunk.tokens)
        if chunk.finish_reason:
            ended.add(chunk.index)
        while current < count:
            _write(answers[current][shown:])
            shown = len(answers[current])
            if current not in ended:
                break
            current, shown = current + 1, 0
            _write("\n\n" if current < count else "\n")
    seconds = time.perf_counter() - started_at
    print(f"{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} a second", file=sys.stderr)
    return answers


def _chat(
    engine: Engine,
    system_messages: list[dict[str, Any]],
    pictures: list[dict[str, Any]],
    sampling: Sampling,
    adapter: str | None,
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    print("Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves.", file=sys.stderr)
    messages = list(system_messages)
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            messages = list(system_messages)
        elif line:
            history = [*messages, _user_message(line, pictures if messages == system_messages else [])]
            try:
                (answer,) = _print_answers(engine.stream(history, sampling, adapter=adapter), 1)
                messages = [*history, {"role": "assistant", "content": answer}]
            except ContextError as error:
                print(f"error: {error}, or type /clear", file=sys.stderr)
            except KeyboardInterrupt:
                print("\nstopped; that turn is forgotten", file=sys.stderr)


def _read_line() -> str | None:
    # `input` writes its prompt to standard output, which holds only answers when it is redirected.
    print("" if sys.stdout.isatty() else "> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if sys.stdout.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
        return None
