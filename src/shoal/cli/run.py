"""shoal run"""

import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from shoal._errors import ContextError, RequestError, ShoalError
from shoal.cli import loading_flags as flags
from shoal.engine.engine import Engine, Prompt
from shoal.engine.options import Sampling
from shoal.engine.results import Chunk

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(
    model: flags.Model,
    prompts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", help="`-` is standard input.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_tokens: Annotated[int | None, Option(help="The longest answer.  [default: the rest of the context]")] = None,
    temperature: Annotated[
        float | None, Option(help="0 picks the likeliest token.  [default: the model's, or 0.8]")
    ] = None,
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens under this share of the best one's probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens already seen.")] = None,
    presence_penalty: Annotated[float, Option(help="Taken from tokens already generated.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, for each time.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes the answers repeat.")] = None,
    stop: Annotated[list[str] | None, Option(help="End an answer before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False,
    backend: flags.Backend = "auto",
    quant: flags.Quant = None,
    threads: flags.Threads = None,
    ctx_size: flags.CtxSize = None,
    parallel: flags.Parallel = flags.PARALLEL,
    kv_tokens: flags.KvTokens = None,
    drafts: flags.Drafts = True,
) -> None:
    """Answer one prompt, several at once or standard input; with none, chat.

    \b
    shoal run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" "Name a fish."
    cat question.txt | shoal run model.gguf --temperature 0
    """
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    texts = prompts or ([] if sys.stdin.isatty() else ["-"])
    piped = _read_input() if "-" in texts else ""
    texts = [piped if text == "-" else text for text in texts]
    if raw and (system is not None or not texts):
        raise RequestError("--raw needs a prompt, and leaves no place for --system")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with Engine(
        model,
        backend=backend,
        quant=quant,
        threads=threads,
        ctx_size=ctx_size,
        parallel=parallel,
        kv_tokens=kv_tokens,
        drafts=drafts,
    ) as engine:
        opening = [] if system is None else [{"role": "system", "content": system}]
        if not texts:
            return _chat(engine, opening, sampling)
        # A model with no template can only continue text.
        plain = raw or (system is None and not engine._runner.model.vocabulary.conventions.templates)
        batch: list[Prompt] = [text if plain else [*opening, {"role": "user", "content": text}] for text in texts]
        _print_answers(engine.stream(batch, sampling), len(batch))


def _read_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ShoalError(f"standard input is not UTF-8 at byte {error.start}; convert it, as with iconv") from None
    if not text.strip():
        raise ShoalError("standard input is empty; give a prompt, or run in a terminal to chat")
    return text.removesuffix("\n").removesuffix("\r")


def _write(text: str) -> None:
    # A model's text must not be able to drive the terminal.
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _print_answers(chunks: Iterable[Chunk], count: int) -> list[str]:
    """In order, with an empty line between them. Each streams while those after it are being made."""
    answers, ended = [""] * count, set[int]()
    current = shown = tokens = 0
    began = time.perf_counter()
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
    seconds = time.perf_counter() - began
    print(f"{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} a second", file=sys.stderr)
    return answers


def _chat(engine: Engine, opening: list[dict[str, str]], sampling: Sampling) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    print("Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves.", file=sys.stderr)
    messages = list(opening)
    while (line := _ask()) not in (None, "/exit"):
        if line == "/clear":
            messages = list(opening)
        elif line:
            turn = [*messages, {"role": "user", "content": line}]
            try:
                (answer,) = _print_answers(engine.stream(turn, sampling), 1)
                messages = [*turn, {"role": "assistant", "content": answer}]
            except ContextError as error:
                print(f"error: {error}, or type /clear", file=sys.stderr)
            except KeyboardInterrupt:
                print("\nstopped; that turn is forgotten", file=sys.stderr)


def _ask() -> str | None:
    # `input` writes its prompt to standard output, which holds only answers when it is no terminal.
    print("" if sys.stdout.isatty() else "> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if sys.stdout.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
        return None
