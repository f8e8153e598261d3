"""Starts this machine as the head of a cluster, or as a worker that joins one."""

import logging
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shoal._errors import ClusterError
from shoal.backends import select
from shoal.cluster.control.bootstrap import discovery, ray_process
from shoal.cluster.control.bootstrap.handshake import (
    TOKEN_VARIABLE,
    HandshakeServer,
    UnreachableError,
    Welcome,
    greet_head,
    read_token,
    token_file,
    versions,
)
from shoal.cluster.control.bootstrap.ray_process import RayDaemon
from shoal.cluster.control.planner import Planner
from shoal.cluster.data.channel import Address
from shoal.options import DEFAULT_CLUSTER_PORT, ClusterOptions, ComputeOptions

if TYPE_CHECKING:
    from shoal.cluster.control.head import Head

log = logging.getLogger(__name__)

_FIRST_CONTACT_SECONDS = 20  # a head that was started at the same time may not be up yet
_DISCOVERY_SECONDS = 1.5
_MAX_MISSED_HEARTBEATS = 3


@contextmanager
def started_head(
    options: ClusterOptions, host: str, compute: ComputeOptions, *, load_only: bool = False
) -> Iterator["Head"]:
    """Start the handshake server, Ray, the multicast DNS announcement and the monitor thread, and stop them on exit.

    With `load_only`, the `auto` split maximises throughput under load, and ignores the speed of a single request.
    """
    ray_process.require_extra()
    node = ComputeOptions.taken_from(compute)
    select.choose(node)  # a missing back end is reported here, not by a node that never starts
    token, address = read_token(create=not options.ray_address), discovery.own_address(host)
    loopback = discovery.is_loopback(address)
    ray_process.configure(token, options.cluster_tls, loopback=loopback and not options.ray_address)
    from shoal.cluster.control.head import Head  # imports Ray, which must be configured first

    settings = node, partial(Planner, split=options.split, load_only=load_only), options.min_nodes
    with ExitStack() as stack:
        if options.ray_address:
            yield stack.enter_context(closing(Head(options.ray_address, *settings)))
            return
        listener = stack.enter_context(closing(HandshakeServer((address, options.cluster_port), token)))
        daemon = stack.enter_context(closing(RayDaemon(address, None, node)))
        head = Head(daemon.ray_address, *settings, _node_ip_address=address, _temp_dir=daemon.folder)
        stack.callback(head.close)
        listener.open(Welcome(secrets.token_hex(8), daemon.ray_address, versions(), options.cluster_tls is not None))
        command = f"shoal join {address}:{listener.port}"
        _log_join_command(f"{command} --cluster-tls FOLDER" if options.cluster_tls else command, token, loopback)
        if not loopback:
            stack.enter_context(discovery.announced((address, listener.port)))
        yield head


def _log_join_command(command: str, token: str, loopback: bool) -> None:
    if loopback:
        log.info(
            "this cluster is on loopback (`host` opens it to the network); on this machine, join with: %s", command
        )
    elif os.environ.get(TOKEN_VARIABLE):
        log.info("on each other machine, with the same %s, run: %s", TOKEN_VARIABLE, command)
    elif sys.stderr.isatty():
        log.info("on each other machine run: %s=%s %s", TOKEN_VARIABLE, token, command)
    else:  # the token must not reach a log file
        log.info("on each other machine, with %s set to the text of %s, run: %s", TOKEN_VARIABLE, token_file(), command)


def run_worker(address: Address | None, token: str, tls: Path | None, options: ComputeOptions) -> None:
    """Join a head, and join again whenever it restarts, until interrupted.

    An error before the first join is raised. After that, errors are logged and joining is retried.
    """
    deadline, joined, last_warning = time.monotonic() + _FIRST_CONTACT_SECONDS, False, ""
    while True:
        try:
            head, welcome, own_address = _find_head(address, token)
            _check_tls(head, welcome, tls)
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
                last_warning = str(error)
                log.warning("%s", last_warning)
            time.sleep(1)


def _check_tls(head: Address, welcome: Welcome, tls: Path | None) -> None:
    where = f"the head at {head[0]}:{head[1]}"
    if welcome.tls and not tls:
        raise ClusterError(f"{where} has TLS on; set `cluster_tls` here too", "cluster_tls")
    if tls and not welcome.tls:
        raise ClusterError(f"{where} has TLS off; leave out `cluster_tls`, or set it there too", "cluster_tls")


def _find_head(address: Address | None, token: str) -> tuple[Address, Welcome, str]:
    if address:
        return address, *greet_head(address, token)
    failures = []
    with closing(discovery.discover(_DISCOVERY_SECONDS)) as heads:
        for head in heads:
            try:
                return head, *greet_head(head, token)
            except ClusterError as error:
                failures.append(error)
    local = "127.0.0.1", DEFAULT_CLUSTER_PORT  # a head on loopback doesn't announce itself
    try:
        return local, *greet_head(local, token)
    except UnreachableError:
        pass
    except ClusterError as error:
        failures.append(error)
    if failures:
        # Worth retrying: the head that refused may belong to another cluster, and ours may still appear.
        raise UnreachableError(str(failures[0]))
    raise UnreachableError(
        "no head answered by multicast DNS: this network may block multicast, or the head has no `host` set; "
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
