"""The step loop. One thread runs it; other threads only post to its inbox."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from shoal._errors import ShoalError, first_line
from shoal.backends.contract import Executor, Span, SpanResult
from shoal.engine import drafts
from shoal.engine.choice import Choice
from shoal.engine.mailbox import Mailbox
from shoal.engine.pacing import Pacer
from shoal.engine.request import Ticket
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence, Work
from shoal.engine.stats import Stats
from shoal.text.grammar import GrammarError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Step:
    works: list[Work]
    tokens: int
    cost: float
    began: float
    future: Future[list[SpanResult]]


class StepLoop:
    def __init__(self, executor: Executor, pacer: Pacer, *, parallel: int, use_drafts: bool) -> None:
        self.stats = Stats()
        self.scheduler = Scheduler(executor.layout, parallel, executor.depth)
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._executor, self._pacer = executor, pacer
        self._odds = drafts.Odds() if use_drafts else None
        self._owners: dict[Sequence, tuple[Ticket, Choice]] = {}
        self._flights: deque[_Step] = deque()
        self._touched: set[Mailbox] = set()
        self._stopping = False
        self._last_end = 0.0

    def run(self) -> None:
        """Until `stop` is run. With nothing to do it sleeps on the inbox."""
        while not self._stopping:
            if not self.step():
                if not self._owners:
                    self.scheduler.pool.check(())
                self.inbox.get()()
            while not self.inbox.empty():
                self.inbox.get()()

    def step(self) -> bool:
        """Collect a step that has ended, or start one. False if there was nothing to do."""
        if self._flights and self._flights[0].future.done():
            self._collect(self._flights.popleft())
            progressed = True
        else:
            progressed = len(self._flights) < self._executor.depth and self._launch()
        stats, scheduler = self.stats, self.scheduler
        stats.running, stats.waiting, stats.preemptions = (
            len(scheduler.running),
            scheduler.waiting,
            scheduler.preemptions,
        )
        stats.pages_held, stats.pages_touched = scheduler.pool.held, scheduler.pool.touched
        self._wake()
        return progressed

    def add(self, ticket: Ticket) -> None:
        ticket.unfinished = len(ticket.choices)
        self._owners |= {choice.sequence: (ticket, choice) for choice in ticket.choices}
        self.scheduler.add(ticket.group, (choice.sequence for choice in ticket.choices))

    def end(self, ticket: Ticket, error: ShoalError | None = None) -> None:
        """Finish, cancel or fail a request. Doing so again does nothing."""
        if ticket.choices:
            self.scheduler.cancel(ticket.group)
            for choice in ticket.choices:
                self._owners.pop(choice.sequence, None)
            ticket.choices = []
            ticket.mailbox.end(error)
            self._touched.add(ticket.mailbox)

    def stop(self) -> None:
        self._stopping = True

    def abandon(self, error: ShoalError) -> None:
        """Fail every request, without trusting the scheduler's state. The loop must not run again."""
        while not self.inbox.empty():
            self.inbox.get()()
        for ticket in {ticket for ticket, _ in self._owners.values()}:
            ticket.mailbox.end(error)
            self._touched.add(ticket.mailbox)
        self._wake()

    def _wake(self) -> None:
        if self._touched:
            Mailbox.wake(self._touched)
            self._touched.clear()

    def _launch(self) -> bool:
        began = time.perf_counter()
        budget = self._pacer.budget(sum(s.generated > 0 and not s.group.paused for s in self.scheduler.running))
        planned = self.scheduler.plan(budget)
        if not planned:
            return False
        only_decodes = all(work.count == 1 and work.sequence.generated for work in planned)
        threshold = self._pacer.draft_threshold(len(planned)) if only_decodes else 1.0
        spans: dict[Sequence, Span] = {}
        for work in planned:
            if work.is_current:
                ticket, choice = self._owners[work.sequence]
                choice.began = choice.began or began
                try:
                    spans[work.sequence] = choice.span(work, self._drafts(choice, threshold, len(planned)))
                except Exception as error:
                    self._fail(ticket, error)
        if works := [work for work in planned if work.is_current]:
            batch = [spans[work.sequence] for work in works]
            tokens = sum(len(span.tokens) for span in batch)
            cost = sum(budget.cost_of(span.start, len(span.tokens)) for span in batch)
            self.stats.batch_size.observe(len(batch))
            self.stats.drafted_tokens += tokens - sum(work.count for work in works)
            future = self._executor.submit(batch)
            self._flights.append(_Step(works, tokens, cost, began, future))
            if not future.done():
                future.add_done_callback(lambda _: self.inbox.put(lambda: None))
        return True

    def _drafts(self, choice: Choice, threshold: float, decodes: int) -> list[int]:
        choice.guess = drafts.guess(choice.sequence.tokens) if self._odds and threshold < 1 else None
        if not (self._odds and choice.guess):
            return []
        count = min(self._odds.worthwhile(choice.guess, threshold), drafts.STEP_DRAFTS // decodes)
        usable = choice.usable(choice.guess.tokens[:count])
        return usable[: self.scheduler.reserve(choice.sequence, len(usable))]

    def _collect(self, step: _Step) -> None:
        if error := step.future.exception():
            log.error("a step failed; its requests start again from their tokens", exc_info=error)
            self.stats.failed_steps += 1
            self._flights.clear()
            for ticket in {self._owners[sequence][0] for sequence in self.scheduler.restart(step.works)}:
                self.end(ticket, ShoalError(f"the model failed on this request: {first_line(error)}"))
            return
        now = time.perf_counter()
        self._pacer.observe(now - max(step.began, self._last_end), step.cost, spans=len(step.works), tokens=step.tokens)
        self._last_end = now
        for work, result in zip(step.works, step.future.result(), strict=True):
            if work.is_current:
                ticket, choice = self._owners[work.sequence]
                try:
                    self._advance(ticket, choice, work, result, now)
                except Exception as error:
                    self._fail(ticket, error)

    def _advance(self, ticket: Ticket, choice: Choice, work: Work, result: SpanResult, now: float) -> None:
        if result.error:
            raise ShoalError(result.error)
        previous, stats = choice.last_token_at, self.stats
        chunk = choice.advance(work, result, now)
        tokens = list(chunk.tokens) if chunk else []
        self.scheduler.complete(work, tokens)
        if chunk is None:
            return
        if self._odds and choice.guess:
            self._odds.observe(choice.guess, tokens)
        if previous:
            stats.gap_seconds.observe(now - previous)
        else:
            stats.first_token_seconds.observe(now - ticket.submitted)
            stats.prompt_tokens += chunk.usage.prompt_tokens
            stats.cached_tokens += chunk.usage.cached_tokens
        stats.generated_tokens += len(tokens)
        stats.accepted_drafts += max(len(tokens) - 1, 0)
        ticket.group.paused = ticket.mailbox.put(chunk)
        self._touched.add(ticket.mailbox)
        if chunk.finish_reason:
            self.scheduler.finish(work.sequence)
            ticket.unfinished -= 1
            if not ticket.unfinished:
                self.end(ticket)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        if not isinstance(error, ShoalError | GrammarError):
            log.error("a request failed", exc_info=error)
        self.end(ticket, error if isinstance(error, ShoalError) else ShoalError(first_line(error)))
