"""A reply as a list of content blocks, as Anthropic's Messages and OpenAI's Responses stream it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shoal.api.service import ParsedChunk
from shoal.api.streaming import new_id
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
