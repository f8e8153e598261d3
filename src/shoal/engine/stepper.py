"""One step on one replica: from the scheduler's plan to spans, and from their results to chunks."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

from shoal._errors import ShoalError, first_line
from shoal.backends.contract import ExecutorLostError, Span, SpanResult
from shoal.engine.active_requests import ActiveRequests
from shoal.engine.scheduling.drafts import MAX_STEP_DRAFTS, Draft, Drafter, DraftPrice
from shoal.engine.scheduling.replicas import EXPECTED_ANSWER_TOKENS, PendingStep, Replica
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence
from shoal.engine.stats import Stats

log = logging.getLogger(__name__)


class Stepper:
    def __init__(
        self,
        requests: ActiveRequests,
        stats: Stats,
        drafter: Drafter,
        *,
        on_launch: Callable[[], None],
        on_result: Callable[[], None],
        on_lost: Callable[[Replica], None],
    ) -> None:
        """`on_launch` is called before a step is submitted, which on one machine returns only when the step has run.

        `on_result` is called, on any thread, when a step ends after its `launch` has returned.
        """
        self._requests, self._stats, self._drafter = requests, stats, drafter
        self._on_launch, self._on_result, self._on_lost = on_launch, on_result, on_lost

    def launch(self, replica: Replica) -> bool:
        """Plan a step and submit it. False if the scheduler has nothing to run."""
        began, scheduler = time.perf_counter(), replica.scheduler
        budget = replica.pacer.budget(sum(each.generated > 0 and not each.group.paused for each in scheduler.running))
        plan = scheduler.plan(budget)
        if not plan:
            return False
        only_decodes = all(each.sequence.generated and not each.sequence.uncomputed for each in plan)
        # Besides its last token, a decode has any accepted drafts that a recurrent state has yet to take in.
        only_decodes &= sum(each.count - 1 for each in plan) <= MAX_STEP_DRAFTS
        running = max(self._stats.running, len(scheduler.running))
        threshold = replica.pacer.draft_threshold(len(plan)) if only_decodes else 1.0
        drafts: Mapping[Sequence, Draft] = {}
        if threshold < 1:
            verifying = partial(replica.pacer.verifying_seconds, len(plan))
            price = DraftPrice(threshold, replica.pacer.decode_seconds(len(plan)), verifying, running)
            self._requests.wake_readers()  # a draft model's steps must not delay them
            drafts = self._drafter.propose([each.sequence for each in plan], price)
            began = time.perf_counter()  # a draft model's time is no part of the step's
        spans: dict[Sequence, Span] = {}
        for scheduled in plan:
            if scheduled.is_current:  # a failure just now may have ended its request
                handle, choice = self._requests.choices[scheduled.sequence]
                choice.began, handle.trace.began = choice.began or began, handle.trace.began or began
                try:
                    draft = drafts.get(scheduled.sequence)
                    tokens = choice.usable_drafts(draft.tokens) if draft else []
                    tokens = tokens and tokens[: scheduler.reserve_drafts(scheduled.sequence, len(tokens))]
                    span = choice.span(scheduled, tokens)
                    spans[scheduled.sequence] = self._drafter.annotate(scheduled.sequence, span, running)
                except Exception as error:
                    self._requests.fail(handle, error)
        if plan := [each for each in plan if each.is_current]:
            batch = [spans[each.sequence] for each in plan]
            token_count = sum(len(span.tokens) for span in batch)
            cost = sum(budget.cost_of(span.start, len(span.tokens)) for span in batch)
            self._stats.batch_size.observe(len(batch))
            self._on_launch()
            self._stats.drafted_tokens += token_count - sum(each.count for each in plan)
            # Readers woken now work beside the kernels. Any sooner, they would take the GIL from the planning above.
            self._requests.wake_readers()
            future = replica.executor.submit(batch)
            replica.in_flight.append(PendingStep(plan, batch, drafts, token_count, cost, began, future))
            if not future.done():
                future.add_done_callback(lambda _: self._on_result())
        return True

    def collect(self, replica: Replica) -> None:
        """Take in the replica's oldest step, which must have ended."""
        step = replica.in_flight.popleft()
        if error := step.future.exception():
            return self._recover(replica, step, error)
        now = time.perf_counter()
        seconds, replica.last_step_end = now - max(step.began, replica.last_step_end), now
        replica.pacer.observe(seconds, step.cost, spans=len(step.plan), tokens=step.tokens, drafted=bool(step.drafts))
        self._stats.steps, self._stats.step_seconds = self._stats.steps + 1, seconds
        for scheduled, span, result in zip(step.plan, step.spans, step.future.result(), strict=True):
            if scheduled.is_current:
                handle, _ = self._requests.choices[scheduled.sequence]
                try:
                    if result.hidden is not None:
                        self._drafter.read_hidden(scheduled.sequence, span, result)
                    self._advance(replica, scheduled, step.drafts.get(scheduled.sequence), result, now)
                except Exception as error:
                    self._requests.fail(handle, error)

    def _recover(self, replica: Replica, step: PendingStep, error: BaseException) -> None:
        if isinstance(error, ExecutorLostError):
            return self._on_lost(replica)
        log.error("a step failed; its requests start again from their tokens", exc_info=error)
        self._stats.failed_steps += 1
        replica.in_flight.clear()
        for handle in {self._requests.choices[sequence][0] for sequence in replica.scheduler.restart(step.plan)}:
            self._requests.end(handle, ShoalError(f"the model failed on this request: {first_line(error)}"))

    def _advance(
        self, replica: Replica, scheduled: ScheduledSpan, draft: Draft | None, result: SpanResult, now: float
    ) -> None:
        if result.error:
            raise ShoalError(result.error)
        handle, choice = self._requests.choices[scheduled.sequence]
        previous_token_at = choice.last_token_at
        if not previous_token_at:
            self._stats.prefilled_tokens += scheduled.count
            self._requests.report_progress(scheduled, now)
        chunk = choice.advance(scheduled, result, now)
        tokens = list(chunk.tokens) if chunk else []
        replica.scheduler.complete(scheduled, tokens)
        if chunk is None:
            return
        if draft:
            draft.observe(tokens)
        if not previous_token_at:  # its prompt is done
            replica.set_backlog(scheduled.sequence, min(choice.remaining, EXPECTED_ANSWER_TOKENS))
        self._stats.record_chunk(handle.trace, chunk, previous_token_at, now)
        self._requests.deliver(scheduled.sequence, chunk)
