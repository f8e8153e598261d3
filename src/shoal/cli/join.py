"""shoal join"""

import signal
import sys
from contextlib import suppress
from typing import Annotated

from typer import Argument

from shoal._errors import RequestError
from shoal.backends import select
from shoal.cli.flags import Flags, with_option_flags
from shoal.cluster.control.bootstrap import ray_process
from shoal.cluster.control.bootstrap.handshake import read_token
from shoal.cluster.data.channel import Address
from shoal.options import DEFAULT_CLUSTER_PORT, ComputeOptions, MemberOptions


@with_option_flags
def join(
    member: Annotated[MemberOptions, Flags()],
    compute: Annotated[ComputeOptions, Flags()],
    head: Annotated[str | None, Argument(metavar="[HOST:PORT]", help="[default: found by multicast DNS]")] = None,
) -> None:
    """Add this machine to a cluster. SHOAL_CLUSTER_TOKEN must hold the head's token.

    \b
    shoal join
    shoal join 192.168.1.20:7380 --memory 8GB
    """
    ray_process.require_extra()
    from shoal.cluster.control.start import run_worker

    select.choose(compute)
    address = None if head is None else _address(head)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(KeyboardInterrupt):
        run_worker(address, read_token(create=False), member.cluster_tls, compute)


def _address(text: str) -> Address:
    host, colon, port = text.partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
        raise RequestError(f"{text!r} is not HOST:PORT; copy the line that the head printed")
    return host, int(port or DEFAULT_CLUSTER_PORT)
