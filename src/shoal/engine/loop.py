"""The step loop, which takes a model's requests from their arrival to their last chunk.

One thread runs it. Other threads only post to its inbox, and read each request's mailbox.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue

from shoal._errors import OutOfMemoryError, ShoalError, UnavailableError, first_line
from shoal.backends.contract import Executor, ExecutorLostError, OnDisk, Span, SpanResult
from shoal.backends.tower import VisionTower
from shoal.engine.choices import Choice
from shoal.engine.masks import MaskWorkers
from shoal.engine.pictures import ImageEncoder
from shoal.engine.provenance import Provenance
from shoal.engine.results import Chunk, Mailbox, PrefillProgress, Usage
from shoal.engine.scheduling.drafts import MAX_STEP_DRAFTS, Draft, Drafter, DraftPrice
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.replicas import EXPECTED_ANSWER_TOKENS, PendingStep, Replica, assign_replica
from shoal.engine.scheduling.scheduler import step_order
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence, SequenceGroup
from shoal.engine.stats import Stats, Trace

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 3.0  # for the disk cache's last writes
_MAX_DRAFT_THRESHOLD = 0.9  # above it, even drafts that are certain save less than finding them takes


@dataclass(eq=False)
class RequestHandle:
    """A submitted request. The reader uses `mailbox` and `cancel`; all else belongs to the model's thread."""

    group: SequenceGroup  # its settings are copied to the groups in `replicas`
    choices: list[Choice]
    mailbox: Mailbox
    cancel: Callable[[], None]
    trace: Trace
    provenance: Provenance = field(init=False)  # of what answers it
    unfinished: int = 0  # choices
    reported: dict[int, int] | None = None  # if it reports progress: the latest `processed` of each choice
    replicas: dict[SequenceGroup, Replica] = field(default_factory=dict)  # its choices form a group on each replica

    @property
    def has_ended(self) -> bool:
        return not self.choices

    def set_paused(self, paused: bool) -> None:
        for group in (self.group, *self.replicas):
            group.paused = paused


class StepLoop:
    def __init__(
        self, new_pacer: Callable[[OnDisk | None], Pacer], tower: VisionTower | None, drafter: Drafter, parallel: int
    ) -> None:
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.replicas: list[Replica] = []
        self.outage: str | None = None  # the reason, while no replica can be started
        self._new_pacer, self._drafter, self._parallel = new_pacer, drafter, parallel
        self._images = ImageEncoder(tower) if tower else None
        self._masks = drafter.grammar_threads = MaskWorkers(self._wake_up)
        self._choices: dict[Sequence, tuple[RequestHandle, Choice]] = {}  # of unfinished sequences
        self._unrouted: list[Sequence] = []  # those that have no replica yet
        self._to_wake: set[Mailbox] = set()
        self._received, self._stopping, self._is_draining = 0, False, False

    def run(self) -> None:
        """Run steps until `stop` is called, or `drain` has had its effect. With nothing to do, sleep on the inbox."""
        while not self._stopping:
            if not self.step():
                if not self._choices:
                    for replica in self.replicas:
                        replica.scheduler.check_no_leaks()
                    if self._is_draining:
                        break
                self.inbox.get()()
            while not self.inbox.empty():
                self.inbox.get()()
        for scheduler in (replica.scheduler for replica in self.replicas):
            if scheduler.offloader:
                scheduler.offloader.flush(scheduler.running, _FLUSH_SECONDS)

    def step(self) -> bool:
        """On each replica, collect a step that has ended, or launch one. Returns False if there was nothing to do."""
        progressed = collected = False
        # A finished step goes first, or its tokens would wait for the vision tower.
        if not any(replica.has_result for replica in self.replicas):
            self._encode_pictures()
        self._route()
        for replica in self.replicas[:]:
            if replica.has_result:
                self._collect(replica)
                progressed = collected = True
            elif replica.can_launch():
                progressed |= self._launch(replica)
            if (offloader := replica.scheduler.offloader) and not replica.has_result:
                progressed |= offloader.advance(self._wake_up)
        has_pictures = self._queue_pictures()
        self._update_stats()
        if has_pictures or not collected:  # after a collect, the launch that follows at once wakes them
            self._wake_readers()
        return progressed or has_pictures

    # Other threads post these calls to the inbox.

    def add(self, handle: RequestHandle) -> None:
        self._received += len(handle.choices)
        handle.unfinished = len(handle.choices)
        self.stats.active[handle.trace] = None
        self._choices |= {choice.sequence: (handle, choice) for choice in handle.choices}
        self._unrouted += [choice.sequence for choice in handle.choices]

    def end(self, handle: RequestHandle, error: ShoalError | None = None) -> None:
        """Finish, cancel or fail a request. A second call does nothing."""
        if handle.has_ended:
            return
        for group, replica in handle.replicas.items():
            replica.scheduler.cancel(group)
        for choice in handle.choices:
            self._forget(handle, choice.sequence)
        handle.choices, handle.replicas = [], {}
        self.stats.retire(handle.trace, "failed" if error else "cancelled" if handle.unfinished else "done")
        handle.mailbox.end(error)
        self._to_wake.add(handle.mailbox)

    def set_executors(self, executors: Items[Executor], error: ShoalError | None) -> None:
        """Run on these executors from now on. Sequences on any other start again from their tokens."""
        for replica in [replica for replica in self.replicas if replica.executor not in executors]:
            self._remove_replica(replica)
        known = [replica.executor for replica in self.replicas]
        self.replicas += [
            Replica(each, self._new_pacer(each.on_disk), self._parallel) for each in executors if each not in known
        ]
        self.replicas.sort(key=lambda replica: executors.index(replica.executor))  # ties in routing go to the first
        self.outage = str(error) if error else None

    def stop(self) -> None:
        self._stopping = True

    def drain(self) -> None:
        """Stop once every request has ended. None waits for its reader, who may be waiting for this."""
        self._is_draining = True
        for handle, _ in self._choices.values():
            handle.set_paused(False)

    def adapters_in_use(self) -> set[int]:
        return {slot for handle, _ in self._choices.values() if (slot := handle.group.adapter) is not None}

    def abort(self, error: ShoalError) -> None:
        """Fail every request, without trusting the schedulers' state. The loop must not run again."""
        self._masks.close()
        while not self.inbox.empty():
            with suppress(Exception):
                self.inbox.get()()
        for handle in {handle for handle, _ in self._choices.values()}:
            handle.mailbox.end(error)
            self._to_wake.add(handle.mailbox)
        self._wake_readers()

    # The parts of a step, in order.

    def _encode_pictures(self) -> None:
        """Run about one layer of the vision tower, for the most urgent sequence that waits for it."""
        if self._images and self._images.tasks:
            sequence = min(self._images.tasks, key=step_order)
            try:
                self._images.advance(sequence)
            except Exception as error:
                self._fail(self._choices[sequence][0], error)

    def _route(self) -> None:
        """Give each new sequence to a replica's scheduler. With no replica they wait, unless there is an outage."""
        self._unrouted = [sequence for sequence in self._unrouted if sequence in self._choices]
        if not self.replicas:
            if self.outage:
                for handle in {self._choices[sequence][0] for sequence in self._unrouted}:
                    self.end(handle, UnavailableError(self.outage))
            return
        assigned: dict[tuple[RequestHandle, Replica], list[Sequence]] = {}
        for sequence in self._unrouted:
            handle, choice = self._choices[sequence]
            replica = assign_replica(self.replicas, sequence, choice.remaining)
            assigned.setdefault((handle, replica), []).append(sequence)
        self._unrouted.clear()
        for (handle, replica), sequences in assigned.items():
            group = replace(handle.group, waiting=deque())
            for sequence in sequences:
                sequence.group = group
            handle.replicas[group] = replica
            replica.scheduler.add(group, sequences)
        for (handle, replica), sequences in assigned.items():
            pool = replica.kv_tokens
            if not handle.has_ended and not all(self._choices[each][1].fit_within(pool) for each in sequences):
                cause = f"the nodes that are left hold {pool:,} tokens, too few for this request"
                self.end(handle, UnavailableError(f"{cause}; shorten it, or bring a node back"))

    def _launch(self, replica: Replica) -> bool:
        """Plan a step and submit it. Returns False if the scheduler has nothing to run."""
        for sequence, failure in self._masks.advance(self.stats.step_seconds).items():
            if sequence in self._choices:
                self._fail(self._choices[sequence][0], failure)
        began, scheduler = time.perf_counter(), replica.scheduler
        decoding = [each.group for each in scheduler.running if each.generated > 0 and not each.group.paused]
        least_urgent = max((each.group.priority for each in scheduler.running), default=0)
        is_awaited = any(each.is_streamed or each.priority < least_urgent for each in decoding)
        budget = replica.pacer.budget(len(decoding), is_awaited=is_awaited)
        if not (plan := scheduler.plan(budget)):
            return False
        running = max(self.stats.running, len(scheduler.running))
        drafts: Mapping[Sequence, Draft] = {}
        if price := _draft_price(replica.pacer, plan, running):
            self._wake_readers()  # a draft model's steps must not delay them
            drafts = self._drafter.propose([each.sequence for each in plan], price)
            began = time.perf_counter()  # a draft model's time is no part of the step's
        spans: dict[Sequence, Span] = {}
        usable, masks = self._usable_drafts(drafts)
        for scheduled in plan:
            if scheduled.is_current:  # a failure in this loop may have ended its request
                sequence = scheduled.sequence
                handle, choice = self._choices[sequence]
                choice.began, handle.trace.began = choice.began or began, handle.trace.began or began
                try:
                    if tokens := usable.get(sequence, []):
                        tokens = tokens[: scheduler.reserve_drafts(sequence, len(tokens))]
                    span = choice.span(scheduled, tokens, masks.get(sequence, []))
                    spans[sequence] = self._drafter.annotate(sequence, span, running)
                except Exception as error:
                    self._fail(handle, error)
        if not (plan := [each for each in plan if each.is_current]):
            return True
        batch = [spans[each.sequence] for each in plan]
        token_count = sum(len(span.tokens) for span in batch)
        cost = sum(budget.cost_of(span.start, len(span.tokens)) for span in batch)
        self.stats.batch_size.observe(len(batch))
        self.stats.drafted_tokens += token_count - sum(each.count for each in plan)
        self._update_stats()  # on one machine, `submit` returns only when the step has run
        # Readers woken now work beside the kernels. Any sooner, they would take the GIL from the planning above.
        self._wake_readers()
        future = replica.executor.submit(batch)
        replica.in_flight.append(PendingStep(plan, batch, drafts, token_count, cost, began, future))
        if not future.done():
            future.add_done_callback(lambda _: self._wake_up())
        return True

    def _usable_drafts(
        self, drafts: Mapping[Sequence, Draft]
    ) -> tuple[dict[Sequence, list[int]], dict[Sequence, list[bytes]]]:
        """The drafts that a step may verify, and for a sequence with a grammar, the mask after each."""
        usable = {each: self._choices[each][1].usable_drafts(draft.tokens) for each, draft in drafts.items()}
        constrained = [each for each, tokens in usable.items() if tokens and each.matcher]
        masks = {each: known for each in constrained if (known := drafts[each].masks) is not None}
        masks |= self._masks.draft_masks({each: usable[each] for each in constrained if each not in masks})
        return usable | {each: usable[each][: len(masks.get(each, ()))] for each in constrained}, masks

    def _collect(self, replica: Replica) -> None:
        """Take in the results of the replica's oldest step, which must have ended."""
        step = replica.in_flight.popleft()
        if error := step.future.exception():
            return self._recover(replica, step, error)
        now = time.perf_counter()
        seconds, replica.last_step_end = now - max(step.began, replica.last_step_end), now
        replica.pacer.observe(seconds, step.cost, spans=len(step.plan), tokens=step.tokens, drafted=bool(step.drafts))
        self.stats.steps, self.stats.step_seconds = self.stats.steps + 1, seconds
        for scheduled, span, result in zip(step.plan, step.spans, step.future.result(), strict=True):
            if scheduled.is_current:
                handle, _ = self._choices[scheduled.sequence]
                try:
                    if result.hidden is not None:
                        self._drafter.read_hidden(scheduled.sequence, span, result)
                    self._advance(replica, scheduled, step.drafts.get(scheduled.sequence), result, now)
                except Exception as error:
                    self._fail(handle, error)

    def _advance(
        self, replica: Replica, scheduled: ScheduledSpan, draft: Draft | None, result: SpanResult, now: float
    ) -> None:
        """Apply one span's result to its choice and its scheduler, and send the reader any chunk."""
        if result.error:
            raise ShoalError(result.error)
        handle, choice = self._choices[scheduled.sequence]
        previous_token_at = choice.last_token_at
        if not previous_token_at:
            self.stats.prefilled_tokens += scheduled.count
            self._report_progress(scheduled, now)
        chunk = choice.advance(scheduled, result, now)
        tokens = list(chunk.tokens) if chunk else []
        replica.scheduler.complete(scheduled, tokens)
        if chunk is None:
            return
        if draft:
            draft.observe(tokens)
        if not previous_token_at:  # its prompt is done
            replica.set_backlog(scheduled.sequence, min(choice.remaining, EXPECTED_ANSWER_TOKENS))
        self.stats.record_chunk(handle.trace, chunk, previous_token_at, now)
        if (matcher := scheduled.sequence.matcher) and not chunk.finish_reason:
            self._masks.add(scheduled.sequence, matcher)
        self._deliver(scheduled.sequence, chunk)

    def _report_progress(self, scheduled: ScheduledSpan, now: float) -> None:
        """Report the cached prefix, and then each span of the prompt. A span that is computed again is left out."""
        handle, choice = self._choices[scheduled.sequence]
        if handle.reported is None:
            return
        for processed, at in ((scheduled.start, choice.began), (scheduled.start + scheduled.count, now)):
            if processed > handle.reported.get(choice.index, -1):
                handle.reported[choice.index] = processed
                usage = Usage(choice.prompt_length, scheduled.sequence.cached or 0, 0, at - choice.began, 0.0)
                self._deliver(scheduled.sequence, PrefillProgress(choice.index, "", (), usage, processed=processed))

    def _deliver(self, sequence: Sequence, chunk: Chunk) -> None:
        """Hand a chunk to the request's reader, and pause the request if that reader has fallen behind."""
        handle, choice = self._choices[sequence]
        if not choice.is_internal and handle.mailbox.put(chunk) and not self._is_draining:
            handle.set_paused(True)
        self._to_wake.add(handle.mailbox)
        if chunk.finish_reason:
            handle.replicas[sequence.group].scheduler.finish(sequence)
            self._forget(handle, sequence)
            handle.unfinished -= 1
            if not handle.unfinished:
                self.end(handle)

    def _queue_pictures(self) -> bool:
        """Queue the pictures that the schedulers have asked for. Returns whether any wait to be encoded."""
        if not self._images:
            return False
        for scheduler in (replica.scheduler for replica in self.replicas):
            for sequence, start in scheduler.unencoded.items():
                if sequence in self._choices and (pictures := self._choices[sequence][1].pictures):
                    self._images.add(sequence, pictures, start)
            scheduler.unencoded.clear()
        return bool(self._images.tasks)

    def _update_stats(self) -> None:
        schedulers = [replica.scheduler for replica in self.replicas]
        self.stats.update(schedulers, received=self._received, unscheduled=len(self._unrouted))

    def _wake_readers(self) -> None:
        if self._to_wake:
            Mailbox.wake(self._to_wake)
            self._to_wake.clear()

    def _wake_up(self) -> None:
        """End the loop's sleep on its inbox. Any thread may call this."""
        self.inbox.put(lambda: None)

    # Failures and clean-up.

    def _recover(self, replica: Replica, step: PendingStep, error: BaseException) -> None:
        if isinstance(error, ExecutorLostError):
            return self._remove_replica(replica)
        trace = None if isinstance(error, ShoalError) else error
        log.error(
            "a step failed, and its requests start again from their tokens: %s", first_line(error), exc_info=trace
        )
        self.stats.failed_steps += 1
        replica.in_flight.clear()
        for handle in {self._choices[sequence][0] for sequence in replica.scheduler.restart(step.plan)}:
            kind, setting = (
                (OutOfMemoryError, error.setting) if isinstance(error, OutOfMemoryError) else (ShoalError, None)
            )
            self.end(handle, kind(f"the model failed on this request: {first_line(error)}", setting))

    def _remove_replica(self, replica: Replica) -> None:
        """Drop a replica. Its sequences are routed again at the next step."""
        self.replicas.remove(replica)
        orphans = [each for each, (handle, _) in self._choices.items() if handle.replicas.get(each.group) is replica]
        for sequence in orphans:
            if self._choices[sequence][0].replicas.pop(sequence.group, None):
                replica.scheduler.cancel(sequence.group)
        self._unrouted += orphans

    def _fail(self, handle: RequestHandle, error: BaseException) -> None:
        """End a request with any exception. One that Shoal didn't raise on purpose is logged too."""
        if not isinstance(error, ShoalError):
            log.error("a request failed", exc_info=error)
        self.end(handle, error if isinstance(error, ShoalError) else ShoalError(first_line(error)))

    def _forget(self, handle: RequestHandle, sequence: Sequence) -> None:
        if self._choices.pop(sequence, None):
            self._drafter.remember(sequence)
        self._masks.cancel(sequence)
        if self._images:
            self._images.tasks.pop(sequence, None)
        if replica := handle.replicas.get(sequence.group):
            replica.set_backlog(sequence, 0)


def _draft_price(pacer: Pacer, plan: Items[ScheduledSpan], running: int) -> DraftPrice | None:
    """What drafts would cost in this step. None if it has prompt tokens, or if no draft could save time."""
    if not all(each.sequence.generated and not each.sequence.uncomputed for each in plan):
        return None
    # Besides its last token, a decode has any accepted drafts that a recurrent state has yet to take in.
    if sum(each.count - 1 for each in plan) > MAX_STEP_DRAFTS:
        return None
    if (threshold := pacer.draft_threshold(len(plan))) > _MAX_DRAFT_THRESHOLD:
        return None
    return DraftPrice(threshold, pacer.decode_seconds(len(plan)), partial(pacer.verifying_seconds, len(plan)), running)
