"""A machine that lends itself to a head, and follows it through restarts."""

import logging
import time
from contextlib import closing
from pathlib import Path

from shoal._errors import ClusterError
from shoal.cluster.control.bootstrap import discovery, ray_process
from shoal.cluster.control.bootstrap.handshake import DEFAULT_PORT, Address, UnreachableError, Welcome, knock
from shoal.cluster.control.bootstrap.ray_process import Daemon, NodeOptions

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20  # for the first contact, since a head that was started at the same time is not up yet
_MISSED_KNOCKS = 3


def run_worker(address: Address | None, token: str, tls: Path | None, options: NodeOptions) -> None:
    """Until interrupted. Before the first contact a fault ends it; after that it waits for the head to return."""
    deadline, joined, told = time.monotonic() + _PATIENCE_SECONDS, False, ""
    while True:
        try:
            door, welcome, own = _find(address, token)
            if welcome.tls != (tls is not None):
                way = "give --cluster-tls here too" if welcome.tls else "leave out --cluster-tls, or give it there too"
                raise ClusterError(f"the head at {door[0]}:{door[1]} has TLS {'on' if welcome.tls else 'off'}; {way}")
            ray_process.configure(token, tls, loopback=discovery.is_loopback(own))
            with closing(Daemon(own, welcome.ray_address, options)) as daemon:
                log.info("joined the head at %s:%d as %s; Ctrl-C leaves", *door, own)
                joined, told = True, ""
                _stay(daemon, door, token, welcome)
            log.warning("lost the head; this node joins again when it is back")
        except ClusterError as error:
            if not joined and (not isinstance(error, UnreachableError) or time.monotonic() > deadline):
                raise
            if joined and told != str(error):
                log.warning("%s", told := str(error))
            time.sleep(1)


def _find(address: Address | None, token: str) -> tuple[Address, Welcome, str]:
    if address:
        return address, *knock(address, token)
    heard, failures = discovery.discover(1.5), []
    for door in [*heard, ("127.0.0.1", DEFAULT_PORT)]:
        try:
            return door, *knock(door, token)
        except ClusterError as error:
            if door in heard or not isinstance(error, UnreachableError):
                failures.append(error)
    if failures:
        # The right head may yet appear beside a stranger's.
        raise UnreachableError(str(failures[0]))
    raise UnreachableError(
        "no head answered by multicast DNS: this network may block multicast, or the head lacks --host; "
        "run the line that the head printed, `shoal join HOST:PORT`"
    )


def _stay(daemon: Daemon, door: Address, token: str, welcome: Welcome) -> None:
    missed = 0
    while daemon.is_alive and missed < _MISSED_KNOCKS:
        time.sleep(1)
        try:
            if knock(door, token)[0] != welcome:
                return
            missed = 0
        except ClusterError:
            missed += 1
