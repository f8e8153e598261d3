"""Runs the application on a socket, from loading the models to a graceful shutdown."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import uvicorn

from shoal._errors import ShoalError
from shoal._local_server import LocalServer
from shoal.api.access import Access
from shoal.api.app import create_app
from shoal.api.connections import TimedConnection
from shoal.jobs.server.supervisor import Supervisor
from shoal.service.registry import Registry

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 300
_WORKERS = 64  # for storage and large answers; enough that a few slow requests hold up no others


class HttpServer:
    """Binds its port on construction, so that a port in use is reported before any model loads."""

    def __init__(self, registry: Registry, access: Access, host: str, port: int) -> None:
        self._registry = registry
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self._local = LocalServer(own, port, os.getpid(), access.secret)
        if not ipaddress.ip_address(address).is_loopback:
            try:
                access.keys.open_to_network()
            except ShoalError:
                self._socket.close()
                raise
            if not access.keys.is_required:
                log.warning("anyone who can reach %s can use this server; set `api_key` or SHOAL_API_KEY", self.url)
        self.started = threading.Event()
        self._failure: Exception | None = None
        self._app = create_app(registry, access, self.started, lambda: self._uvicorn.should_exit)
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            lifespan="off",
            http=TimedConnection,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        self._uvicorn: uvicorn.Server = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until `stop`, or on the main thread until SIGTERM or SIGINT. Requests in progress finish first."""
        threading.Thread(target=self._load_served, name="shoal-start", daemon=True).start()
        try:
            with self._local.announced():
                asyncio.run(self._serve())
        finally:
            self._registry.close()
            self._socket.close()
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    async def _serve(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_WORKERS, "shoal-http"))
        supervisor: Supervisor = self._app.state.supervisor
        await asyncio.to_thread(supervisor.start)
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            await asyncio.to_thread(supervisor.stop)

    def _load_served(self) -> None:
        try:
            for name in (model.name for model in self._registry.names.served.values() if model.preload):
                with closing(self._registry.lease(name)) as lease:
                    lease.runner.loaded.result()
        except Exception as error:
            self._failure = error
            self.stop()
        else:
            self.started.set()
            log.info("serving on %s", self.url)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ShoalError(
                f"port {port} on {host} is already in use; stop what uses it, or choose another `port`", "port"
            ) from None
        reason = getattr(error, "strerror", None) or error
        raise ShoalError(f"can't listen on {host} port {port} ({reason}); check `host` and `port`") from None
    # Accepted connections inherit this. asyncio sets it only where the socket's proto is IPPROTO_TCP, and here it is 0.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
