"""A model's unfinished requests. Every chunk that they get, and every way that they end, passes through here."""

import logging

from shoal._errors import ShoalError, first_line
from shoal.engine.requests.choice import Choice
from shoal.engine.requests.mailbox import Mailbox
from shoal.engine.requests.request import RequestHandle
from shoal.engine.requests.results import Chunk, PrefillProgress, Usage
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence
from shoal.engine.stats import Stats

log = logging.getLogger(__name__)


class ActiveRequests:
    def __init__(self, stats: Stats) -> None:
        self.choices: dict[Sequence, tuple[RequestHandle, Choice]] = {}  # of unfinished sequences
        self._stats = stats
        self._to_wake: set[Mailbox] = set()

    def add(self, handle: RequestHandle) -> None:
        handle.unfinished = len(handle.choices)
        self._stats.active[handle.trace] = None
        self.choices |= {choice.sequence: (handle, choice) for choice in handle.choices}

    def deliver(self, sequence: Sequence, chunk: Chunk) -> None:
        """Hand a chunk to the request's reader, and pause the request if that reader has fallen behind."""
        handle, _ = self.choices[sequence]
        if handle.mailbox.put(chunk):
            handle.set_paused(True)
        self._to_wake.add(handle.mailbox)
        if chunk.finish_reason:
            handle.replicas[sequence.group].scheduler.finish(sequence)
            self._forget(handle, sequence)
            handle.unfinished -= 1
            if not handle.unfinished:
                self.end(handle)

    def report_progress(self, scheduled: ScheduledSpan, now: float) -> None:
        """Report a prompt's computed span, and before the first, the cache's share. Recomputed spans are left out."""
        handle, choice = self.choices[scheduled.sequence]
        if handle.reported is None:
            return
        for processed, at in ((scheduled.start, choice.began), (scheduled.start + scheduled.count, now)):
            if processed > handle.reported.get(choice.index, -1):
                handle.reported[choice.index] = processed
                usage = Usage(choice.prompt_length, scheduled.sequence.cached or 0, 0, at - choice.began, 0.0)
                self.deliver(scheduled.sequence, PrefillProgress(choice.index, "", (), usage, processed=processed))

    def end(self, handle: RequestHandle, error: ShoalError | None = None) -> None:
        """Finish, cancel or fail a request. Doing so again does nothing."""
        if handle.has_ended:
            return
        for group, replica in handle.replicas.items():
            replica.scheduler.cancel(group)
        for choice in handle.choices:
            self._forget(handle, choice.sequence)
        handle.choices, handle.replicas = [], {}
        self._stats.retire(handle.trace, "failed" if error else "cancelled" if handle.unfinished else "done")
        handle.mailbox.end(error)
        self._to_wake.add(handle.mailbox)

    def fail(self, handle: RequestHandle, error: Exception) -> None:
        """End a request with any exception. One that Shoal didn't raise on purpose is logged too."""
        if not isinstance(error, ShoalError):
            log.error("a request failed", exc_info=error)
        self.end(handle, error if isinstance(error, ShoalError) else ShoalError(first_line(error)))

    def abort_all(self, error: ShoalError) -> None:
        """Give every reader the error, and touch no scheduler."""
        for handle in {handle for handle, _ in self.choices.values()}:
            handle.mailbox.end(error)
            self._to_wake.add(handle.mailbox)
        self.wake_readers()

    def wake_readers(self) -> None:
        if self._to_wake:
            Mailbox.wake(self._to_wake)
            self._to_wake.clear()

    def _forget(self, handle: RequestHandle, sequence: Sequence) -> None:
        self.choices.pop(sequence, None)
        if replica := handle.replicas.get(sequence.group):
            replica.set_backlog(sequence, 0)
