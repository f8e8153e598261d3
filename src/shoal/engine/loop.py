"""The step loop. One thread runs it; other threads only post to its inbox."""

from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from shoal._errors import ShoalError
from shoal.backends.tower import VisionTower
from shoal.engine.active_requests import ActiveRequests
from shoal.engine.image_encoder import ImageEncoder
from shoal.engine.requests.request import RequestHandle
from shoal.engine.router import Router
from shoal.engine.scheduling.drafts import Drafter
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.stats import Stats
from shoal.engine.stepper import Stepper

_FLUSH_SECONDS = 3.0


class StepLoop:
    """The `Router` gives a request to a scheduler, and then the `Stepper` runs it to its end."""

    def __init__(
        self, new_pacer: Callable[[], Pacer], tower: VisionTower | None, drafter: Drafter, parallel: int
    ) -> None:
        self.stats = Stats()
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._requests = ActiveRequests(self.stats)
        self.router = Router(self._requests, new_pacer, parallel)
        self._images = ImageEncoder(tower, self._requests) if tower else None
        self._stepper = Stepper(
            self._requests,
            self.stats,
            drafter,
            on_launch=self._update_stats,
            on_result=self._wake_up,
            on_lost=self.router.remove_replica,
        )
        self._received, self._stopping = 0, False

    def run(self) -> None:
        """Until `stop` is run. With nothing to do it sleeps on the inbox."""
        while not self._stopping:
            if not self.step():
                for replica in () if self._requests.choices else self.router.replicas:
                    replica.scheduler.check_no_leaks()
                self.inbox.get()()
            while not self.inbox.empty():
                self.inbox.get()()
        for scheduler in (replica.scheduler for replica in self.router.replicas):
            if scheduler.offloader:
                scheduler.offloader.flush(scheduler.running, _FLUSH_SECONDS)

    def step(self) -> bool:
        """On each replica, collect a step that has ended, or launch one. False if there was nothing to do."""
        replicas, progressed, collected = self.router.replicas, False, False
        # A finished step goes first, or its tokens would wait for the tower.
        if self._images and not any(replica.has_result for replica in replicas):
            self._images.advance()
        self.router.route()
        for replica in replicas[:]:
            if replica.has_result:
                self._stepper.collect(replica)
                progressed = collected = True
            elif replica.can_launch():
                progressed |= self._stepper.launch(replica)
            if (offloader := replica.scheduler.offloader) and not replica.has_result:
                progressed |= offloader.advance(self._wake_up)
        schedulers = [replica.scheduler for replica in replicas]
        has_pictures = self._images is not None and self._images.take_from(schedulers)
        self._update_stats()
        if has_pictures or not collected:  # otherwise the next launch does it, or the next call, which follows at once
            self._requests.wake_readers()
        return progressed or has_pictures

    def add(self, handle: RequestHandle) -> None:
        self._received += len(handle.choices)
        self._requests.add(handle)
        self.router.add(handle)

    def cancel(self, handle: RequestHandle) -> None:
        self._requests.end(handle)

    def stop(self) -> None:
        self._stopping = True

    def abort(self, error: ShoalError) -> None:
        """Fail every request, without trusting the schedulers' state. The loop must not run again."""
        while not self.inbox.empty():
            with suppress(Exception):
                self.inbox.get()()
        self._requests.abort_all(error)

    def _update_stats(self) -> None:
        schedulers = [replica.scheduler for replica in self.router.replicas]
        self.stats.update(schedulers, received=self._received, unscheduled=self.router.unrouted)

    def _wake_up(self) -> None:
        self.inbox.put(lambda: None)
