"""The step loop. One thread runs it; other threads only post to its inbox."""

import logging
import time
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from contextlib import suppress
from queue import SimpleQueue

from shoal._errors import ShoalError, UnavailableError, first_line
from shoal.backends.contract import Executor, LostError, Span, SpanResult
from shoal.backends.tower import VisionTower
from shoal.engine.image_encoder import ImageEncoder
from shoal.engine.requests.choice import Choice
from shoal.engine.requests.mailbox import Mailbox
from shoal.engine.requests.request import RequestHandle
from shoal.engine.scheduling import drafts
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.replicas import ANSWER_TOKENS, PendingStep, Replica, route
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence, SequenceGroup
from shoal.engine.stats import Stats
from shoal.text.constraints.grammar import GrammarError

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self, new_pacer: Callable[[], Pacer], tower: VisionTower | None, *, parallel: int, use_drafts: bool
    ) -> None:
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.outage: str | None = None  # why no lane is on its way
        self._new_pacer, self._parallel = new_pacer, parallel
        self._odds = drafts.AcceptanceRates() if use_drafts else None
        self._replicas: list[Replica] = []
        self._owners: dict[Sequence, tuple[RequestHandle, Choice]] = {}  # of unfinished sequences
        self._parked: dict[Sequence, None] = {}  # those that have no lane
        self._looker = ImageEncoder(tower) if tower else None
        self._looking: dict[RequestHandle, Iterator[None]] = {}  # requests whose pictures are not rows yet
        self._touched: set[Mailbox] = set()
        self._stopping = False

    def run(self) -> None:
        """Until `stop` is run. With nothing to do it sleeps on the inbox."""
        while not self._stopping:
            if not self.step():
                for replica in () if self._owners else self._replicas:
                    replica.scheduler.pool.check(())
                self.inbox.get()()
            while not self.inbox.empty():
                self.inbox.get()()

    def step(self) -> bool:
        """On each lane, collect a step that has ended, or start one. False if there was nothing to do."""
        # The tower takes its turn once a step has ended, or the step's tokens would wait for it.
        if progressed := bool(self._looking) and not any(replica.has_result for replica in self._replicas):
            self._look()
        if self._parked:
            self._route()
        for replica in self._replicas[:]:
            if replica.has_result:
                self._collect(replica, replica.in_flight.popleft())
                progressed = True
            elif replica.has_room():
                progressed |= self._launch(replica)
        self.stats.count(
            [replica.scheduler for replica in self._replicas], parked=len(self._parked) + len(self._looking)
        )
        self._wake()
        return progressed

    def use(self, executors: Items[Executor], error: ShoalError | None) -> None:
        """Run on these from now on. Sequences on any other start again from their tokens."""
        for replica in [replica for replica in self._replicas if replica.executor not in executors]:
            self._drop(replica)
        known = [replica.executor for replica in self._replicas]
        self._replicas += [Replica(each, self._new_pacer(), self._parallel) for each in executors if each not in known]
        self._replicas.sort(key=lambda replica: executors.index(replica.executor))  # ties in routing go to the first
        self.outage = str(error) if error else None

    def add(self, handle: RequestHandle) -> None:
        handle.unfinished = len(handle.choices)
        self.stats.active[handle.trace] = None
        self._owners |= {choice.sequence: (handle, choice) for choice in handle.choices}
        if self._looker and any(choice.pictures for choice in handle.choices):
            self._looking[handle] = self._looker.look(handle.choices)
        else:
            self._park(handle)

    def end(self, handle: RequestHandle, error: ShoalError | None = None) -> None:
        """Finish, cancel or fail a request. Doing so again does nothing."""
        if handle.choices:
            self._looking.pop(handle, None)
            for group, replica in handle.parts.items():
                replica.scheduler.cancel(group)
            for choice in handle.choices:
                self._forget(handle, choice.sequence)
            handle.choices, handle.parts = [], {}
            self.stats.retire(handle.trace, "failed" if error else "cancelled" if handle.unfinished else "done")
            handle.mailbox.end(error)
            self._touched.add(handle.mailbox)

    def stop(self) -> None:
        self._stopping = True

    def abandon(self, error: ShoalError) -> None:
        """Fail every request, without trusting the schedulers' state. The loop must not run again."""
        while not self.inbox.empty():
            with suppress(Exception):
                self.inbox.get()()
        for handle in {handle for handle, _ in self._owners.values()}:
            handle.mailbox.end(error)
            self._touched.add(handle.mailbox)
        self._wake()

    def _wake(self) -> None:
        if self._touched:
            Mailbox.wake(self._touched)
            self._touched.clear()

    def _forget(self, handle: RequestHandle, sequence: Sequence) -> None:
        self._owners.pop(sequence, None)
        self._parked.pop(sequence, None)
        if replica := handle.parts.get(sequence.group):
            replica.charge(sequence, 0)

    def _park(self, handle: RequestHandle) -> None:
        self._parked |= dict.fromkeys(choice.sequence for choice in handle.choices)

    def _look(self) -> None:
        handle = min(self._looking, key=lambda handle: handle.group.priority)
        try:
            next(self._looking[handle])
        except StopIteration:
            del self._looking[handle]
            self._park(handle)
        except Exception as error:
            self._fail(handle, error)

    def _route(self) -> None:
        if not self._replicas:
            for handle in {self._owners[sequence][0] for sequence in self._parked} if self.outage else ():
                self.end(handle, UnavailableError(self.outage))
            return
        parts: dict[tuple[RequestHandle, Replica], list[Sequence]] = {}
        for sequence in self._parked:
            handle, choice = self._owners[sequence]
            parts.setdefault((handle, route(self._replicas, sequence, choice.remaining)), []).append(sequence)
        self._parked.clear()
        for (handle, replica), sequences in parts.items():
            group = SequenceGroup(handle.group.priority, handle.group.reuses_prefixes, handle.group.paused)
            for sequence in sequences:
                sequence.group = group
            handle.parts[group] = replica
            replica.scheduler.add(group, sequences)
        for (handle, replica), sequences in parts.items():
            if handle.choices and not all(self._owners[each][1].confine(replica.capacity) for each in sequences):
                shrunk = f"the nodes that are left hold {replica.capacity:,} tokens, too few for this request"
                self.end(handle, UnavailableError(f"{shrunk}; shorten it, or bring a node back"))

    def _drop(self, replica: Replica) -> None:
        self._replicas.remove(replica)
        for sequence, (handle, _) in self._owners.items():
            if handle.parts.get(sequence.group) is replica:
                self._parked[sequence] = None
        for sequence in self._parked:
            sequence.keys = []  # the next lane's pages may have another size
            if self._owners[sequence][0].parts.pop(sequence.group, None):
                replica.scheduler.cancel(sequence.group)

    def _launch(self, replica: Replica) -> bool:
        began, scheduler = time.perf_counter(), replica.scheduler
        budget = replica.pacer.budget(sum(s.generated > 0 and not s.group.paused for s in scheduler.running))
        planned = scheduler.plan(budget)
        if not planned:
            return False
        only_decodes = all(work.count == 1 and work.sequence.generated for work in planned)
        threshold = replica.pacer.draft_threshold(len(planned)) if only_decodes else 1.0
        spans: dict[Sequence, Span] = {}
        for work in planned:
            if work.is_current:
                handle, choice = self._owners[work.sequence]
                choice.began, handle.trace.began = choice.began or began, handle.trace.began or began
                try:
                    spans[work.sequence] = choice.span(work, self._drafts(replica, choice, threshold, len(planned)))
                except Exception as error:
                    self._fail(handle, error)
        if works := [work for work in planned if work.is_current]:
            batch = [spans[work.sequence] for work in works]
            tokens = sum(len(span.tokens) for span in batch)
            cost = sum(budget.cost_of(span.start, len(span.tokens)) for span in batch)
            self.stats.batch_size.observe(len(batch))
            self.stats.drafted_tokens += tokens - sum(work.count for work in works)
            future = replica.executor.submit(batch)
            replica.in_flight.append(PendingStep(works, tokens, cost, began, future))
            if not future.done():
                future.add_done_callback(lambda _: self.inbox.put(lambda: None))
        return True

    def _drafts(self, replica: Replica, choice: Choice, threshold: float, decodes: int) -> list[int]:
        choice.guess = drafts.guess(choice.sequence.tokens) if self._odds and threshold < 1 else None
        if not (self._odds and choice.guess):
            return []
        count = min(self._odds.worthwhile(choice.guess, threshold), drafts.STEP_DRAFTS // decodes)
        usable = choice.usable(choice.guess.tokens[:count])
        return usable[: replica.scheduler.reserve(choice.sequence, len(usable))]

    def _collect(self, replica: Replica, step: PendingStep) -> None:
        if isinstance(step.future.exception(), LostError):
            return self._drop(replica)
        if error := step.future.exception():
            log.error("a step failed; its requests start again from their tokens", exc_info=error)
            self.stats.failed_steps += 1
            replica.in_flight.clear()
            for handle in {self._owners[sequence][0] for sequence in replica.scheduler.restart(step.works)}:
                self.end(handle, ShoalError(f"the model failed on this request: {first_line(error)}"))
            return
        now = time.perf_counter()
        seconds, replica.last_end = now - max(step.began, replica.last_end), now
        replica.pacer.observe(seconds, step.cost, spans=len(step.works), tokens=step.tokens)
        self.stats.steps, self.stats.step_seconds = self.stats.steps + 1, seconds
        for work, result in zip(step.works, step.future.result(), strict=True):
            if work.is_current:
                handle, choice = self._owners[work.sequence]
                try:
                    self._advance(replica, handle, choice, work, result, now)
                except Exception as error:
                    self._fail(handle, error)

    def _advance(
        self,
        replica: Replica,
        handle: RequestHandle,
        choice: Choice,
        work: ScheduledSpan,
        result: SpanResult,
        now: float,
    ) -> None:
        if result.error:
            raise ShoalError(result.error)
        previous, stats = choice.last_token_at, self.stats
        chunk = choice.advance(work, result, now)
        tokens = list(chunk.tokens) if chunk else []
        replica.scheduler.complete(work, tokens)
        if chunk is None:
            return
        if self._odds and choice.guess:
            self._odds.observe(choice.guess, tokens)
        if previous:
            stats.gap_seconds.observe(now - previous)
        else:
            stats.first_token_seconds.observe(now - handle.trace.submitted)
            handle.trace.first_token = handle.trace.first_token or now
            stats.prompt_tokens += chunk.usage.prompt_tokens
            stats.cached_tokens += chunk.usage.cached_tokens
            replica.charge(work.sequence, min(choice.remaining, ANSWER_TOKENS))
        stats.generated_tokens += len(tokens)
        handle.trace.generated_tokens += len(tokens)
        stats.accepted_drafts += max(len(tokens) - 1, 0)
        if handle.mailbox.put(chunk):
            handle.pause(True)
        self._touched.add(handle.mailbox)
        if chunk.finish_reason:
            replica.scheduler.finish(work.sequence)
            self._forget(handle, work.sequence)
            handle.unfinished -= 1
            if not handle.unfinished:
                self.end(handle)

    def _fail(self, handle: RequestHandle, error: Exception) -> None:
        if not isinstance(error, ShoalError | GrammarError):
            log.error("a request failed", exc_info=error)
        self.end(handle, error if isinstance(error, ShoalError) else ShoalError(first_line(error)))
