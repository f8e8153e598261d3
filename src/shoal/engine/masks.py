"""Computes grammars' token masks on other threads, so that a slow grammar holds up only its own sequences.

Most masks take microseconds, so the step loop waits a moment for them, which keeps its batch together. A sequence whose
mask is late sits out steps until it is ready. Each API key has its own threads.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from shoal.engine.scheduling.sequence import Sequence
from shoal.text.constraints.matcher import Matcher, allows

T = TypeVar("T")

_MIN_WAIT_SECONDS = 0.004
_WAIT_SHARE = 0.1  # of a step's time


class _Lane:
    """A queue of tasks. One thread runs them in turn, since waking a thread costs more than most masks do."""

    def __init__(self, threads: int) -> None:
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._pool = ThreadPoolExecutor(threads, "shoal-masks")

    def add(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.append((task, future))
        return future

    def start(self) -> Future[None]:
        return self._pool.submit(self._drain)

    def _drain(self) -> None:
        while True:
            try:
                task, future = self._tasks.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:  # a Rust panic is not an `Exception`
                    future.set_exception(error)


class MaskWorkers:
    """The model's thread calls its methods."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called on any thread when a late mask is ready."""
        self._wake = wake
        # By key name. A second thread takes over the quick masks if a grammar turns slow all at once.
        self._quick = defaultdict[str, _Lane](partial(_Lane, 2))
        self._slow = defaultdict[str, _Lane](partial(_Lane, 1))
        self._needed: dict[Sequence, Matcher] = {}
        self._started: dict[Sequence, Future[bytes]] = {}
        self._wait_seconds = _MIN_WAIT_SECONDS

    def add(self, sequence: Sequence, matcher: Matcher) -> None:
        """Keep a sequence out of steps until its next mask is ready."""
        sequence.awaits_mask, self._needed[sequence] = True, matcher

    def cancel(self, sequence: Sequence) -> None:
        self._needed.pop(sequence, None)
        if future := self._started.pop(sequence, None):
            future.cancel()

    def advance(self, step_seconds: float) -> dict[Sequence, BaseException]:
        """Start the masks that are needed, and release the sequences that have theirs. Returns those that failed."""
        if self._needed:
            self._wait_seconds = max(_MIN_WAIT_SECONDS, _WAIT_SHARE * step_seconds)
            needed, self._needed = self._needed, {}
            quick = {each: matcher.compute_mask for each, matcher in needed.items() if self._is_quick(matcher)}
            for sequence in (each for each in needed if each not in quick):
                lane = self._slow[sequence.group.sender.key_name]
                self._started[sequence] = lane.add(needed[sequence].compute_mask)
                lane.start()
            self._started |= self._run_quick(quick)
            for future in (self._started[each] for each in needed):
                if not future.done():
                    future.add_done_callback(lambda _: self._wake())
        failed = {}
        for sequence in [each for each, future in self._started.items() if future.done()]:
            sequence.awaits_mask = False
            if error := self._started.pop(sequence).exception():
                failed[sequence] = error
        return failed

    def draft_masks(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, list[bytes]]:
        """For each sequence, the mask after each of its drafts, as far as its grammar and the time allow."""
        return self.look_ahead(
            {
                each: partial(_draft_masks, tokens)
                for each, tokens in drafts.items()
                if each.matcher and each.matcher.mask and allows(each.matcher.mask, tokens[0])
            }
        )

    def look_ahead(self, tasks: Mapping[Sequence, Callable[[Matcher, float], T]]) -> dict[Sequence, T]:
        """Give each task a copy of its sequence's matcher and its seconds. Returns the results that came in time."""
        if not tasks:
            return {}
        futures = self._run_quick(
            {
                each: partial(task, each.matcher.copy(), self._wait_seconds / 2)
                for each, task in tasks.items()
                if each.matcher and self._is_quick(each.matcher)
            }
        )
        return {
            sequence: future.result()
            for sequence, future in futures.items()
            if not future.cancel() and future.done() and not future.exception()
        }

    def close(self) -> None:
        for sequence in list(self._started):
            self.cancel(sequence)

    def _is_quick(self, matcher: Matcher) -> bool:
        return matcher.mask_seconds < self._wait_seconds

    def _run_quick(self, tasks: Mapping[Sequence, Callable[[], T]]) -> dict[Sequence, Future[T]]:
        """Start the tasks, and wait a moment for them."""
        lanes = {sequence: self._quick[sequence.group.sender.key_name] for sequence in tasks}
        futures = {sequence: lanes[sequence].add(task) for sequence, task in tasks.items()}
        drains = {lane.start(): lane for lane in set(lanes.values())}
        for late in wait(drains, self._wait_seconds).not_done if drains else ():
            drains[late].start()
        return futures


def _draft_masks(drafts: list[int], matcher: Matcher, seconds: float) -> list[bytes]:
    return matcher.draft_masks(drafts, seconds)
