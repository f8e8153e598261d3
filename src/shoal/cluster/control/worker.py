"""A worker machine: it joins a head, and joins again whenever the head restarts."""

import logging
import time
from contextlib import closing
from pathlib import Path

from shoal._errors import ClusterError
from shoal.cluster.control.bootstrap import discovery, ray_process
from shoal.cluster.control.bootstrap.handshake import DEFAULT_PORT, Address, UnreachableError, Welcome, greet_head
from shoal.cluster.control.bootstrap.ray_process import NodeOptions, RayDaemon

log = logging.getLogger(__name__)

_FIRST_CONTACT_SECONDS = 20  # a head that was started at the same time may not be up yet
_MAX_MISSED_HEARTBEATS = 3


def run_worker(address: Address | None, token: str, tls: Path | None, options: NodeOptions) -> None:
    """Run until interrupted. An error before the first join is raised; after that it is logged, and joining retried."""
    deadline, joined, last_warning = time.monotonic() + _FIRST_CONTACT_SECONDS, False, ""
    while True:
        try:
            head, welcome, own_address = _find_head(address, token)
            if welcome.tls != (tls is not None):
                advice = (
                    "give --cluster-tls here too" if welcome.tls else "leave out --cluster-tls, or give it there too"
                )
                raise ClusterError(
                    f"the head at {head[0]}:{head[1]} has TLS {'on' if welcome.tls else 'off'}; {advice}"
                )
            ray_process.configure(token, tls, loopback=discovery.is_loopback(own_address))
            with closing(RayDaemon(own_address, welcome.ray_address, options)) as daemon:
                log.info("joined the head at %s:%d as %s; Ctrl-C leaves", *head, own_address)
                joined, last_warning = True, ""
                _wait_until_head_lost(daemon, head, token, welcome)
            log.warning("lost the head; this node joins again when it is back")
        except ClusterError as error:
            if not joined and (not isinstance(error, UnreachableError) or time.monotonic() > deadline):
                raise
            if joined and last_warning != str(error):
                log.warning("%s", last_warning := str(error))
            time.sleep(1)


def _find_head(address: Address | None, token: str) -> tuple[Address, Welcome, str]:
    if address:
        return address, *greet_head(address, token)
    discovered, failures = discovery.discover(1.5), []
    for head in [*discovered, ("127.0.0.1", DEFAULT_PORT)]:
        try:
            return head, *greet_head(head, token)
        except ClusterError as error:
            if head in discovered or not isinstance(error, UnreachableError):
                failures.append(error)
    if failures:
        # Worth retrying: the head that refused may belong to another cluster, and ours may still appear.
        raise UnreachableError(str(failures[0]))
    raise UnreachableError(
        "no head answered by multicast DNS: this network may block multicast, or the head lacks --host; "
        "run the line that the head printed, `shoal join HOST:PORT`"
    )


def _wait_until_head_lost(daemon: RayDaemon, head: Address, token: str, welcome: Welcome) -> None:
    missed = 0
    while daemon.is_alive and missed < _MAX_MISSED_HEARTBEATS:
        time.sleep(1)
        try:
            if greet_head(head, token)[0] != welcome:
                return
            missed = 0
        except ClusterError:
            missed += 1
