"""The step loop. One thread runs it; other threads only post to its inbox."""

import logging
import time
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from contextlib import suppress
from queue import SimpleQueue

from shoal._errors import ShoalError, UnavailableError, first_line
from shoal.backends.contract import Executor, LostError, Span, SpanResult
from shoal.backends.tower import Tower
from shoal.engine.image_encoder import Looker
from shoal.engine.requests.choice import Choice
from shoal.engine.requests.mailbox import Mailbox
from shoal.engine.requests.request import Ticket
from shoal.engine.scheduling import drafts
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.replicas import ANSWER_TOKENS, Lane, Step, route
from shoal.engine.scheduling.sequence import Group, Sequence, Work
from shoal.engine.stats import Stats
from shoal.text.constraints.grammar import GrammarError

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(self, new_pacer: Callable[[], Pacer], tower: Tower | None, *, parallel: int, use_drafts: bool) -> None:
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.outage: str | None = None  # why no lane is on its way
        self._new_pacer, self._parallel = new_pacer, parallel
        self._odds = drafts.Odds() if use_drafts else None
        self._lanes: list[Lane] = []
        self._owners: dict[Sequence, tuple[Ticket, Choice]] = {}  # of unfinished sequences
        self._parked: dict[Sequence, None] = {}  # those that have no lane
        self._looker = Looker(tower) if tower else None
        self._looking: dict[Ticket, Iterator[None]] = {}  # requests whose pictures are not rows yet
        self._touched: set[Mailbox] = set()
        self._stopping = False

    def run(self) -> None:
        """Until `stop` is run. With nothing to do it sleeps on the inbox."""
        while not self._stopping:
            if not self.step():
                for lane in () if self._owners else self._lanes:
                    lane.scheduler.pool.check(())
                self.inbox.get()()
            while not self.inbox.empty():
                self.inbox.get()()

    def step(self) -> bool:
        """On each lane, collect a step that has ended, or start one. False if there was nothing to do."""
        # The tower takes its turn once a step has ended, or the step's tokens would wait for it.
        if progressed := bool(self._looking) and not any(lane.has_result for lane in self._lanes):
            self._look()
        if self._parked:
            self._route()
        for lane in self._lanes[:]:
            if lane.has_result:
                self._collect(lane, lane.flights.popleft())
                progressed = True
            elif lane.has_room():
                progressed |= self._launch(lane)
        self.stats.count([lane.scheduler for lane in self._lanes], parked=len(self._parked) + len(self._looking))
        self._wake()
        return progressed

    def use(self, executors: Items[Executor], error: ShoalError | None) -> None:
        """Run on these from now on. Sequences on any other start again from their tokens."""
        for lane in [lane for lane in self._lanes if lane.executor not in executors]:
            self._drop(lane)
        known = [lane.executor for lane in self._lanes]
        self._lanes += [Lane(each, self._new_pacer(), self._parallel) for each in executors if each not in known]
        self._lanes.sort(key=lambda lane: executors.index(lane.executor))  # ties in routing go to the first
        self.outage = str(error) if error else None

    def add(self, ticket: Ticket) -> None:
        ticket.unfinished = len(ticket.choices)
        self.stats.active[ticket.trace] = None
        self._owners |= {choice.sequence: (ticket, choice) for choice in ticket.choices}
        if self._looker and any(choice.pictures for choice in ticket.choices):
            self._looking[ticket] = self._looker.look(ticket.choices)
        else:
            self._park(ticket)

    def end(self, ticket: Ticket, error: ShoalError | None = None) -> None:
        """Finish, cancel or fail a request. Doing so again does nothing."""
        if ticket.choices:
            self._looking.pop(ticket, None)
            for group, lane in ticket.parts.items():
                lane.scheduler.cancel(group)
            for choice in ticket.choices:
                self._forget(ticket, choice.sequence)
            ticket.choices, ticket.parts = [], {}
            self.stats.retire(ticket.trace, "failed" if error else "cancelled" if ticket.unfinished else "done")
            ticket.mailbox.end(error)
            self._touched.add(ticket.mailbox)

    def stop(self) -> None:
        self._stopping = True

    def abandon(self, error: ShoalError) -> None:
        """Fail every request, without trusting the schedulers' state. The loop must not run again."""
        while not self.inbox.empty():
            with suppress(Exception):
                self.inbox.get()()
        for ticket in {ticket for ticket, _ in self._owners.values()}:
            ticket.mailbox.end(error)
            self._touched.add(ticket.mailbox)
        self._wake()

    def _wake(self) -> None:
        if self._touched:
            Mailbox.wake(self._touched)
            self._touched.clear()

    def _forget(self, ticket: Ticket, sequence: Sequence) -> None:
        self._owners.pop(sequence, None)
        self._parked.pop(sequence, None)
        if lane := ticket.parts.get(sequence.group):
            lane.charge(sequence, 0)

    def _park(self, ticket: Ticket) -> None:
        self._parked |= dict.fromkeys(choice.sequence for choice in ticket.choices)

    def _look(self) -> None:
        ticket = min(self._looking, key=lambda ticket: ticket.group.priority)
        try:
            next(self._looking[ticket])
        except StopIteration:
            del self._looking[ticket]
            self._park(ticket)
        except Exception as error:
            self._fail(ticket, error)

    def _route(self) -> None:
        if not self._lanes:
            for ticket in {self._owners[sequence][0] for sequence in self._parked} if self.outage else ():
                self.end(ticket, UnavailableError(self.outage))
            return
        parts: dict[tuple[Ticket, Lane], list[Sequence]] = {}
        for sequence in self._parked:
            ticket, choice = self._owners[sequence]
            parts.setdefault((ticket, route(self._lanes, sequence, choice.remaining)), []).append(sequence)
        self._parked.clear()
        for (ticket, lane), sequences in parts.items():
            group = Group(ticket.group.priority, ticket.group.reuses_prefixes, ticket.group.paused)
            for sequence in sequences:
                sequence.group = group
            ticket.parts[group] = lane
            lane.scheduler.add(group, sequences)
        for (ticket, lane), sequences in parts.items():
            if ticket.choices and not all(self._owners[each][1].confine(lane.capacity) for each in sequences):
                shrunk = f"the nodes that are left hold {lane.capacity:,} tokens, too few for this request"
                self.end(ticket, UnavailableError(f"{shrunk}; shorten it, or bring a node back"))

    def _drop(self, lane: Lane) -> None:
        self._lanes.remove(lane)
        for sequence, (ticket, _) in self._owners.items():
            if ticket.parts.get(sequence.group) is lane:
                self._parked[sequence] = None
        for sequence in self._parked:
            sequence.keys = []  # the next lane's pages may have another size
            if self._owners[sequence][0].parts.pop(sequence.group, None):
                lane.scheduler.cancel(sequence.group)

    def _launch(self, lane: Lane) -> bool:
        began, scheduler = time.perf_counter(), lane.scheduler
        budget = lane.pacer.budget(sum(s.generated > 0 and not s.group.paused for s in scheduler.running))
        planned = scheduler.plan(budget)
        if not planned:
            return False
        only_decodes = all(work.count == 1 and work.sequence.generated for work in planned)
        threshold = lane.pacer.draft_threshold(len(planned)) if only_decodes else 1.0
        spans: dict[Sequence, Span] = {}
        for work in planned:
            if work.is_current:
                ticket, choice = self._owners[work.sequence]
                choice.began, ticket.trace.began = choice.began or began, ticket.trace.began or began
                try:
                    spans[work.sequence] = choice.span(work, self._drafts(lane, choice, threshold, len(planned)))
                except Exception as error:
                    self._fail(ticket, error)
        if works := [work for work in planned if work.is_current]:
            batch = [spans[work.sequence] for work in works]
            tokens = sum(len(span.tokens) for span in batch)
            cost = sum(budget.cost_of(span.start, len(span.tokens)) for span in batch)
            self.stats.batch_size.observe(len(batch))
            self.stats.drafted_tokens += tokens - sum(work.count for work in works)
            future = lane.executor.submit(batch)
            lane.flights.append(Step(works, tokens, cost, began, future))
            if not future.done():
                future.add_done_callback(lambda _: self.inbox.put(lambda: None))
        return True

    def _drafts(self, lane: Lane, choice: Choice, threshold: float, decodes: int) -> list[int]:
        choice.guess = drafts.guess(choice.sequence.tokens) if self._odds and threshold < 1 else None
        if not (self._odds and choice.guess):
            return []
        count = min(self._odds.worthwhile(choice.guess, threshold), drafts.STEP_DRAFTS // decodes)
        usable = choice.usable(choice.guess.tokens[:count])
        return usable[: lane.scheduler.reserve(choice.sequence, len(usable))]

    def _collect(self, lane: Lane, step: Step) -> None:
        if isinstance(step.future.exception(), LostError):
            return self._drop(lane)
        if error := step.future.exception():
            log.error("a step failed; its requests start again from their tokens", exc_info=error)
            self.stats.failed_steps += 1
            lane.flights.clear()
            for ticket in {self._owners[sequence][0] for sequence in lane.scheduler.restart(step.works)}:
                self.end(ticket, ShoalError(f"the model failed on this request: {first_line(error)}"))
            return
        now = time.perf_counter()
        seconds, lane.last_end = now - max(step.began, lane.last_end), now
        lane.pacer.observe(seconds, step.cost, spans=len(step.works), tokens=step.tokens)
        self.stats.steps, self.stats.step_seconds = self.stats.steps + 1, seconds
        for work, result in zip(step.works, step.future.result(), strict=True):
            if work.is_current:
                ticket, choice = self._owners[work.sequence]
                try:
                    self._advance(lane, ticket, choice, work, result, now)
                except Exception as error:
                    self._fail(ticket, error)

    def _advance(self, lane: Lane, ticket: Ticket, choice: Choice, work: Work, result: SpanResult, now: float) -> None:
        if result.error:
            raise ShoalError(result.error)
        previous, stats = choice.last_token_at, self.stats
        chunk = choice.advance(work, result, now)
        tokens = list(chunk.tokens) if chunk else []
        lane.scheduler.complete(work, tokens)
        if chunk is None:
            return
        if self._odds and choice.guess:
            self._odds.observe(choice.guess, tokens)
        if previous:
            stats.gap_seconds.observe(now - previous)
        else:
            stats.first_token_seconds.observe(now - ticket.trace.submitted)
            ticket.trace.first_token = ticket.trace.first_token or now
            stats.prompt_tokens += chunk.usage.prompt_tokens
            stats.cached_tokens += chunk.usage.cached_tokens
            lane.charge(work.sequence, min(choice.remaining, ANSWER_TOKENS))
        stats.generated_tokens += len(tokens)
        ticket.trace.generated_tokens += len(tokens)
        stats.accepted_drafts += max(len(tokens) - 1, 0)
        if ticket.mailbox.put(chunk):
            ticket.pause(True)
        self._touched.add(ticket.mailbox)
        if chunk.finish_reason:
            lane.scheduler.finish(work.sequence)
            self._forget(ticket, work.sequence)
            ticket.unfinished -= 1
            if not ticket.unfinished:
                self.end(ticket)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        if not isinstance(error, ShoalError | GrammarError):
            log.error("a request failed", exc_info=error)
        self.end(ticket, error if isinstance(error, ShoalError) else ShoalError(first_line(error)))
