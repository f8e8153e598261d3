"""A reply as a list of blocks that open, grow and close, as Anthropic's and OpenAI's Responses streams need."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shoal.api.service import Delta
from shoal.api.streaming import new_id
from shoal.text.chat.replies import Call, CallStart


@dataclass
class Block:
    index: int
    kind: Literal["content", "reasoning", "arguments"]
    id: str
    name: str = ""  # of the tool
    text: str = ""

    def call(self) -> Call:
        return Call(self.id, self.name, self.text)


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []

    def add(self, delta: Delta) -> Iterator[tuple[Literal["open", "grow", "close"], Block, str]]:
        """What the delta changes, with the text that a block grows by."""
        for event in delta.events:
            if isinstance(event, CallStart):
                yield from self._open(Block(len(self.all), "arguments", event.id, event.name))
                continue
            if not self.all or self.all[-1].kind != event.kind:
                yield from self._open(Block(len(self.all), event.kind, new_id("")))
            self.all[-1].text += event.text
            yield "grow", self.all[-1], event.text
        if delta.chunk.finish_reason:
            if not self.all:
                yield from self._open(Block(0, "content", new_id("")))
            yield "close", self.all[-1], ""

    def _open(self, block: Block) -> Iterator[tuple[Literal["open", "close"], Block, str]]:
        if self.all:
            yield "close", self.all[-1], ""
        self.all.append(block)
        yield "open", block, ""

    @staticmethod
    def of(whole: Delta) -> list[Block]:
        blocks = Blocks()
        for _ in blocks.add(whole):
            pass
        return blocks.all
