"""Finds heads on the local network by multicast DNS. An announcement holds an address and nothing secret.

zeroconf is an optional extra, so only the functions that use it import it.
"""

import ipaddress
import logging
import queue
import secrets
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import psutil

from shoal._errors import ClusterError
from shoal.cluster.data.channel import Address

if TYPE_CHECKING:
    from zeroconf import Zeroconf

_SERVICE = "_shoal._tcp.local."
_MDNS = ("224.0.0.251", 5353)
_MAX_HEADS = 16


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(host: str) -> str:
    """The IPv4 address at which other machines can reach a server that listens on `host`."""
    try:
        address = socket.gethostbyname(host) if host != "::" else "0.0.0.0"
    except (OSError, UnicodeError):
        raise ClusterError(
            f"{host} has no IPv4 address, which a cluster needs; set `host` to one, or to 0.0.0.0", "host"
        ) from None
    if address != "0.0.0.0":
        return address
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(_MDNS)  # sends nothing, and only picks a route
        if (address := str(probe.getsockname()[0])) != "0.0.0.0":
            return address
    return next(iter(_network_addresses()), "127.0.0.1")


@contextmanager
def announced(address: Address) -> Iterator[None]:
    from zeroconf import ServiceInfo

    name = f"shoal-{secrets.token_hex(4)}"
    service = ServiceInfo(
        _SERVICE, f"{name}.{_SERVICE}", address[1], parsed_addresses=[address[0]], server=f"{name}.local."
    )
    with _open_zeroconf([address[0]]) as zeroconf:
        zeroconf.register_service(service, cooperating_responders=True)
        yield


def discover(seconds: float) -> Generator[Address, None, None]:
    """Yield each head that answers within the time, whatever its token, as soon as it does."""
    from zeroconf import ServiceBrowser

    if not (interfaces := _network_addresses()):
        time.sleep(seconds)
        return
    names, deadline = queue.SimpleQueue[str](), time.monotonic() + seconds
    with (
        _open_zeroconf(interfaces) as zeroconf,
        ServiceBrowser(zeroconf, _SERVICE, handlers=[lambda name, **_: names.put(name)]),
        suppress(queue.Empty),
    ):
        seen: set[str] = set()
        while len(seen) < _MAX_HEADS:
            if (name := names.get(timeout=max(0, deadline - time.monotonic()))) in seen:
                continue
            seen.add(name)
            if (service := zeroconf.get_service_info(_SERVICE, name, 500)) and service.port:
                yield from ((address, service.port) for address in service.parsed_addresses())


def _open_zeroconf(interfaces: list[str]) -> "Zeroconf":
    from zeroconf import Zeroconf

    logging.getLogger("zeroconf").setLevel(logging.CRITICAL)  # it logs a traceback whenever a firewall refuses a packet
    return Zeroconf(interfaces=interfaces)


def _network_addresses() -> list[str]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if name in up and each.family == socket.AF_INET and not is_loopback(each.address)
    ]
