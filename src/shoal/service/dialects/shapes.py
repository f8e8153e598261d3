"""Parts of a reply that several dialects share: content blocks and llama-server's timings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from shoal.engine.results import Chunk, PrefillProgress
from shoal.service.call import ParsedChunk, new_id
from shoal.text.chat.replies import ParsedToolCall, ToolCallStart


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
