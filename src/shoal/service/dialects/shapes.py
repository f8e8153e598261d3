"""Parts of a reply that several dialects share: content blocks, log probabilities and llama-server's timings."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shoal.backends.contract import Logprob
from shoal.engine.results import Chunk, PrefillProgress
from shoal.service.call import ParsedChunk, new_id
from shoal.text.chat.replies import ParsedToolCall, ToolCallStart
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass
class ReplyBlock:
    """A run of content, a run of reasoning, or one tool call's arguments."""

    index: int
    kind: Literal["content", "reasoning", "arguments"]
    id: str
    name: str = ""  # of the tool
    text: str = ""

    def call(self) -> ParsedToolCall:
        return ParsedToolCall(self.id, self.name, self.text)


class ReplyBlocks:
    def __init__(self) -> None:
        self.all: list[ReplyBlock] = []

    def add(self, parsed: ParsedChunk) -> Iterator[tuple[Literal["start", "delta", "stop"], ReplyBlock, str]]:
        """Add a chunk, and yield each change to a block. A "delta" comes with the text that was appended."""
        for event in parsed.events:
            if isinstance(event, ToolCallStart):
                yield from self._start(ReplyBlock(len(self.all), "arguments", event.id, event.name))
                continue
            if not self.all or self.all[-1].kind != event.kind:
                yield from self._start(ReplyBlock(len(self.all), event.kind, new_id("")))
            self.all[-1].text += event.text
            yield "delta", self.all[-1], event.text
        if parsed.chunk.finish_reason:
            if not self.all:
                yield from self._start(ReplyBlock(0, "content", new_id("")))
            yield "stop", self.all[-1], ""

    def _start(self, block: ReplyBlock) -> Iterator[tuple[Literal["start", "stop"], ReplyBlock, str]]:
        if self.all:
            yield "stop", self.all[-1], ""
        self.all.append(block)
        yield "start", block, ""

    @staticmethod
    def of(whole: ParsedChunk) -> list[ReplyBlock]:
        """The blocks of an unstreamed reply."""
        blocks = ReplyBlocks()
        for _ in blocks.add(whole):
            pass
        return blocks.all


def token_name(vocabulary: Vocabulary, token: int) -> str:
    """A token's text, or OpenAI's `bytes:` notation if it is not valid UTF-8 by itself."""
    piece = vocabulary.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def as_entries(vocabulary: Vocabulary, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
    """Log probabilities in the shape of chat completions, which llama.cpp and Ollama use too."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, piece = token_name(vocabulary, token), vocabulary.piece(token)
        return {"id": token, "token": name, "logprob": logprob, "bytes": list(piece)}

    return [entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]} for each in logprobs]


class LegacyLogprobs:
    """The parallel lists of /v1/completions' `logprobs`. It tracks the text offset across one choice's chunks."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.offset = 0  # characters
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def columns(self, logprobs: Sequence[Logprob], first: int | None = None) -> dict[str, list[Any]]:
        """`first` is a prompt's first token, which has no probability."""
        vocabulary, unscored = self._vocabulary, [] if first is None else [first]
        tokens, offsets = [*unscored, *(each.token for each in logprobs)], []
        for token in tokens:
            offsets.append(self.offset)
            self.offset += len(self._decoder.decode(vocabulary.piece(token)))
        tops = []
        for each in logprobs:
            tops.append(dict[str, float]())
            for token, logprob in each.top:
                tops[-1].setdefault(token_name(vocabulary, token), logprob)
        return {
            "tokens": [token_name(vocabulary, token) for token in tokens],
            "token_logprobs": [*(None for _ in unscored), *(each.logprob for each in logprobs)],
            "top_logprobs": [*(None for _ in unscored), *tops],
            "text_offset": offsets,
        }


def timings(chunk: Chunk) -> dict[str, float]:
    usage = chunk.usage
    computed = (chunk.processed if isinstance(chunk, PrefillProgress) else usage.prompt_tokens) - usage.cached_tokens
    decoded = max(usage.completion_tokens - 1, 0)  # the first token is produced by prefill
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_rates("prompt", computed, usage.prompt_seconds),
        "predicted_n": usage.completion_tokens,
        **_rates("predicted", decoded, usage.completion_seconds),
    }


def _rates(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_ms": seconds * 1e3,
        f"{name}_per_token_ms": seconds * 1e3 / tokens if tokens > 0 else 0.0,
        f"{name}_per_second": tokens / seconds if tokens > 0 and seconds else 0.0,
    }


def progress_fields(chunk: Chunk) -> dict[str, Any]:
    """llama-server's `prompt_progress` field. It is empty unless the chunk reports a prefill's progress."""
    if not isinstance(chunk, PrefillProgress):
        return {}
    usage = chunk.usage
    counts = {"total": usage.prompt_tokens, "cache": usage.cached_tokens, "processed": chunk.processed}
    return {"prompt_progress": counts | {"time_ms": round(usage.prompt_seconds * 1e3)}}
