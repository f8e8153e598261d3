"""The head's view of one node."""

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
from shoal.cluster.control.node import CONCURRENCY_GROUPS, ActorHandle, LiveChains, Node, NodeReport
from shoal.cluster.data.channel import SILENCE_SECONDS, Credentials

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.5

_START_SECONDS = 180
_Actor: Any = ray.remote(concurrency_groups=CONCURRENCY_GROUPS, max_concurrency=16)(Node)  # type: ignore[call-overload]


def cause_of(error: BaseException) -> BaseException:
    """The error that a node raised, without Ray's wrapping."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


class Member:
    """Creates a node's actor, checks its versions, starts it, and then polls it for reports.

    Only the head's monitor thread changes it.
    """

    def __init__(
        self,
        ray_id: str,
        address: str,
        head_options: NodeOptions | None,
        credentials: Credentials,
        wake: Callable[..., None],
    ) -> None:
        self.credentials = credentials  # the head's, for connections to this node
        self.id, self.address, self.is_head = ray_id[:12], address, head_options is not None
        on_node = NodeAffinitySchedulingStrategy(ray_id, soft=False)
        actor = _Actor.options(num_cpus=0, enable_task_events=False, scheduling_strategy=on_node)
        self.actor: ActorHandle = actor.remote(self.id, address, head_options)
        self.report: NodeReport | None = None
        self.failure: str | None = None
        self.failed_at = 0.0
        self._wake, self._phase = wake, "versions"
        self._track(self.actor.versions.remote())

    @property
    def is_live(self) -> bool:
        return self.report is not None and not self.failure

    def poll(self, live_chains: LiveChains) -> None:
        """Handle the reply to the last call, if it has come, and make the next call. It never blocks."""
        waited = time.monotonic() - self._sent_at
        if self.failure:
            return
        if not self._reply.done():
            if waited > (SILENCE_SECONDS if self.report else _START_SECONDS):
                self.mark_failed(f"it has not answered for {waited:.0f} s")
        elif error := self._reply.exception():
            self.mark_failed("its process has ended" if self.report else first_line(cause_of(error)))
        elif self._phase == "versions":
            try:
                handshake.check_versions(self._reply.result(), "it")
            except ClusterError as mismatch:
                return self.mark_failed(str(mismatch))
            self._phase = "start"
            self._track(self.actor.start.remote(self.credentials.key))
        else:
            if self._phase == "report":
                if not self.report:
                    log.info("node %s has joined", self.address)
                self.report = self._reply.result()
            if self._phase == "start" or waited >= REPORT_SECONDS:
                self._phase = "report"
                self._track(self.actor.report.remote(live_chains))

    def mark_failed(self, reason: str) -> None:
        if not self.failure:
            log.warning("%s node %s: %s", "lost" if self.report else "can't use", self.address, reason)
            self.failure, self.failed_at = reason, time.monotonic()
            ray.kill(self.actor)

    def _track(self, call: Any) -> None:
        self._sent_at = time.monotonic()
        self._reply: Future[Any] = call.future()
        self._reply.add_done_callback(self._wake)
