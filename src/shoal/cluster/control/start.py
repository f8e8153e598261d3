"""Starts a head: its handshake server, Ray, the multicast DNS announcement and the monitor thread."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.backends import select
from shoal.backends.select import ComputeOptions
from shoal.cluster import secret
from shoal.cluster.control.bootstrap import ray_process
from shoal.cluster.control.bootstrap.handshake import HandshakeServer, Welcome, versions
from shoal.cluster.control.bootstrap.ray_process import NodeOptions, RayDaemon
from shoal.cluster.control.planning.placement import Split
from shoal.cluster.control.planning.planner import Planner

if TYPE_CHECKING:
    from shoal.cluster.control.head import Head

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    port: int
    min_nodes: int
    split: Split
    tls: Path | None
    ray_address: str | None  # of a cluster that is already running
    memory: int | None


@contextmanager
def started_head(
    options: ClusterOptions, host: str, compute: ComputeOptions, *, load_only: bool = False
) -> Iterator["Head"]:
    """With `load_only`, `--split auto` gives no weight to the speed of one request."""
    ray_process.require_extra()
    from shoal.cluster.control.bootstrap import discovery

    node = NodeOptions.of(compute, options.memory)
    select.choose(node)  # a missing back end is reported here, not by a node that never starts
    token, address = secret.read_token(create=not options.ray_address), discovery.own_address(host)
    loopback = discovery.is_loopback(address)
    ray_process.configure(token, options.tls, loopback=loopback and not options.ray_address)
    from shoal.cluster.control.head import Head

    settings = node, partial(Planner, split=options.split, load_only=load_only), options.min_nodes
    with ExitStack() as stack:
        if options.ray_address:
            yield stack.enter_context(closing(Head(options.ray_address, *settings)))
            return
        listener = stack.enter_context(closing(HandshakeServer((address, options.port), token)))
        daemon = stack.enter_context(closing(RayDaemon(address, None, node)))
        head = Head(daemon.ray_address, *settings, _node_ip_address=address, _temp_dir=daemon.folder)
        stack.callback(head.close)
        listener.open(Welcome(secrets.token_hex(8), daemon.ray_address, versions(), options.tls is not None))
        if not loopback:
            stack.enter_context(discovery.announced((address, listener.port)))
        _log_join_command(
            f"shoal join {address}:{listener.port}{' --cluster-tls FOLDER' * bool(options.tls)}", token, loopback
        )
        yield head


def _log_join_command(command: str, token: str, loopback: bool) -> None:
    if loopback:
        log.info(
            "this cluster is on loopback (--host opens it to the network); on this machine, join with: %s", command
        )
    elif os.environ.get(secret.VARIABLE):
        log.info("on each other machine, with the same %s, run: %s", secret.VARIABLE, command)
    elif sys.stderr.isatty():
        log.info("on each other machine run: %s=%s %s", secret.VARIABLE, token, command)
    else:  # the token must not reach a log file
        log.info(
            "on each other machine, with %s set to the text of %s, run: %s",
            secret.VARIABLE,
            secret.token_file(),
            command,
        )
