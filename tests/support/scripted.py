"""The step loop with a scripted executor: no model, and a cache that shows any page or state used wrongly."""

import zlib
from array import array
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

from shoal.backends.contract import CacheGroup, CacheLayout, Logprob, SamplingParams, SpanResult, check_span
from shoal.engine.choices import Generation, OutputRules
from shoal.engine.loop import RequestHandle, StepLoop
from shoal.engine.results import Mailbox
from shoal.engine.scheduling.drafts import Drafter, TextDrafter
from shoal.engine.scheduling.fairness import Sender
from shoal.engine.scheduling.scheduler import Budget
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup
from shoal.engine.stats import Trace

POISON = 99
VOCABULARY = SimpleNamespace(hidden=(), piece=lambda token: b"x", strips_first_space=False)


def successor(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(successor(tokens))
    return tokens[len(prompt) :]


class ScriptedExecutor:
    """Each KV slot and state holds the whole prefix that it was computed from, so a stale or foreign one is caught."""

    speed, on_disk = 1.0, None

    def __init__(self, layout, depth):
        self.layout, self.depth = layout, depth
        self.slots, self.states, self.queue, self.steps = {}, {}, deque(), []

    def submit(self, spans):
        self.queue.append((spans, Future()))
        self.steps.append(spans)
        return self.queue[-1][1]

    def finish_one(self, fail=False):
        spans, future = self.queue.popleft()
        if fail or any(POISON in span.tokens for span in spans):
            self.slots.clear()
            self.states.clear()
            self.queue.clear()
            future.set_exception(RuntimeError("scripted"))
        else:
            written = [{slot for _, slot in span.state.saves} for span in spans if span.state]
            for span, own in zip(spans, written, strict=False):
                assert not any((own | {span.state.source}) & other for other in written if other is not own)
            future.set_result([self.run(span) for span in spans])

    def run(self, span):
        check_span(span, 1 << 20, self.layout)
        size = self.layout.page_size

        def slot(group, position):
            return group, span.pages[group][position // size], position % size

        prefix = self.slots[slot(0, span.start - 1)] if span.start else b""
        assert len(prefix) == span.start and (not span.state or self.states.get(span.state.source, b"") == prefix)
        prefix += bytes(iter(span.tokens))
        for index, group in enumerate(self.layout.groups):
            for position in range(group.first_page(span.start, size) * size, len(prefix)):
                assert 0 <= slot(index, position)[1] < group.pages
                if position >= span.start:
                    self.slots[slot(index, position)] = prefix[: position + 1]
                elif position % size == size - 1 or position == span.start - 1:
                    assert self.slots[slot(index, position)] == prefix[: position + 1]
        self.states |= {slot: prefix[: span.start + count] for count, slot in span.state.saves} if span.state else {}
        rows = [prefix[:end] for end in range(span.start + 1, len(prefix) + 1)]
        if not span.readout:
            return SpanResult()
        read, tokens = rows[len(rows) - span.readout.rows :], []
        scores = [Logprob(target, len(row)) for target, row in zip(span.readout.targets, read, strict=False)]
        for row in read[len(scores) :]:
            tokens.append(successor(row))
            if prefix[len(row) : len(row) + 1] != bytes(tokens[-1:]):
                break
        return SpanResult(tokens, scores=scores)


class Harness:
    def __init__(self, pages=1000, parallel=8, depth=1, budget=16, drafts=False, page=4, window=None, slots=0):
        """`window` is a second cache group's (window, pages), and perhaps its lookahead."""
        groups = CacheGroup((), None, pages), *([CacheGroup((), *window)] if window else [])
        self.executor = ScriptedExecutor(CacheLayout(page, groups, slots), depth)
        pacer = SimpleNamespace(
            budget=lambda *_, **__: Budget(budget, budget),
            draft_threshold=lambda _: 0.01,
            decode_seconds=lambda _: 1.0,
            verifying_seconds=lambda *_: 0.0,
            observe=lambda *_, **__: None,
        )
        self.loop = StepLoop(lambda _: pacer, None, TextDrafter() if drafts else Drafter(), parallel)
        self.loop.set_executors([self.executor], None)
        self.scheduler = self.loop.replicas[0].scheduler

    def add(self, prompts, limit, priority=0, scored=False, branches=(), unsplit=(), key="", user="", rank=0):
        group, rules = (
            SequenceGroup(priority, Sender(key, user, rank)),
            OutputRules(SamplingParams(), VOCABULARY),
        )
        sequences = [
            Sequence(group, array("i", prompt), 0 if scored else None, likely_branches=branches, unsplit=unsplit)
            for prompt in prompts
        ]
        choices = [
            Generation(index, each, rules, seed=0, number=0, limit=limit) for index, each in enumerate(sequences)
        ]
        handle = RequestHandle(group, choices, Mailbox(streamed=False, on_drained=None), None, Trace(0))
        self.loop.stats.submitted += len(handle.choices)
        self.loop.add(handle)
        return handle

    def tick(self, fail=False):
        while self.loop.step():
            pass
        self.scheduler.check_no_leaks()
        busy = bool(self.executor.queue)
        if busy:
            self.executor.finish_one(fail)
        return busy

    def ticks_until_done(self, handle):
        return next(count for count in range(10_000) if not self.tick() or not handle.choices)

    def drain(self):
        assert any(not self.tick() for _ in range(20_000))
        assert not (self.scheduler.running or self.scheduler.waiting)

    @property
    def computed(self):
        return sum(len(span.tokens) for spans in self.executor.steps for span in spans)
