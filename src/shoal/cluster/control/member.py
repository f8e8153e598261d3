"""A node, as the head knows it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal._errors import ClusterError, first_line
from shoal.cluster.control.bootstrap import handshake
from shoal.cluster.control.bootstrap.ray_process import NodeOptions
from shoal.cluster.control.node import LINK_SECONDS, THREADS, Handle, LiveChains, Node, Report

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.5

_START_SECONDS = 180
_Actor: Any = ray.remote(concurrency_groups=THREADS, max_concurrency=16)(Node)  # type: ignore[call-overload]


def cause_of(error: BaseException) -> BaseException:
    """The error that a node raised, without Ray's wrapping."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


class Member:
    """Only the head's monitor thread changes it. It checks versions, then starts, then asks for reports."""

    def __init__(self, ray_id: str, address: str, head_options: NodeOptions | None, wake: Callable[..., None]) -> None:
        self.id, self.address, self.is_head = ray_id[:12], address, head_options is not None
        here = NodeAffinitySchedulingStrategy(ray_id, soft=False)
        actor = _Actor.options(num_cpus=0, enable_task_events=False, scheduling_strategy=here)
        self.handle: Handle = actor.remote(self.id, address, head_options)
        self.report: Report | None = None
        self.failure: str | None = None
        self.failed_at = 0.0
        self._wake, self._phase = wake, "versions"
        self._ask(self.handle.versions.remote())

    @property
    def is_live(self) -> bool:
        return self.report is not None and not self.failure

    def poll(self, roll: LiveChains) -> None:
        waited = time.monotonic() - self._asked_at
        if self.failure:
            return
        if not self._answer.done():
            if waited > (LINK_SECONDS if self.report else _START_SECONDS):
                self.lose(f"it has not answered for {waited:.0f} s")
        elif error := self._answer.exception():
            self.lose("its process has ended" if self.report else first_line(cause_of(error)))
        elif self._phase == "versions":
            try:
                handshake.check_versions(self._answer.result(), "it")
            except ClusterError as mismatch:
                return self.lose(str(mismatch))
            self._phase = "start"
            self._ask(self.handle.start.remote())
        else:
            if self._phase == "report":
                if not self.report:
                    log.info("node %s has joined", self.address)
                self.report = self._answer.result()
            if self._phase == "start" or waited >= REPORT_SECONDS:
                self._phase = "report"
                self._ask(self.handle.report.remote(roll))

    def lose(self, reason: str) -> None:
        if not self.failure:
            log.warning("%s node %s: %s", "lost" if self.report else "can't use", self.address, reason)
            self.failure, self.failed_at = reason, time.monotonic()
            ray.kill(self.handle)

    def _ask(self, reference: Any) -> None:
        self._asked_at = time.monotonic()
        self._answer: Future[Any] = reference.future()
        self._answer.add_done_callback(self._wake)
