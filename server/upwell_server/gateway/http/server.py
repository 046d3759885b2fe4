"""Runs the gateway on uvicorn."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from contextlib import ExitStack, closing, suppress
from types import FrameType

import uvicorn
from starlette.middleware import Middleware

from upwell_server import network
from upwell_server.control import Heartbeat, Phase, Status
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.http import connections
from upwell_server.gateway.http.app import create_app
from upwell_server.gateway.http.draining import Admission
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.settings import KEY_VARIABLE, LISTENING, GatewaySettings

FLUSH_SECONDS = 2
"""For clients to take the errors of the requests that ran out of time."""
# Longer than the minute for which load balancers reuse a connection.
KEEP_ALIVE_SECONDS = 75
BACKLOG = 2**16 - 1
"""The system lowers it to its own limit."""

log = logging.getLogger(__name__)


def run(fleet: FleetConfig, host: str, port: int, settings: GatewaySettings) -> None:
    """Serves until a signal: SIGTERM drains, and SIGINT fails the open requests."""
    logging.basicConfig(format="upwell gateway: %(message)s")
    logging.getLogger("upwell_server.gateway").setLevel(logging.INFO)
    keys, address = Keys(settings.api_key_file), network.resolve(host)
    network.listen(address, port, "--port").close()
    connections.raise_file_limit()
    app, admission = create_app(fleet, settings, keys), Admission()
    # The last is the innermost.
    app.user_middleware.append(Middleware(admission.around))
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    if warning := exposure_warning(address, keys):
        log.warning("%s", warning)
    with _listen(address, port, settings.client_timeout) as listener:
        # What is imported stays for good, and scanning it would pause every stream.
        gc.freeze()
        # So would scanning a large body or answer again and again as it grows.
        gc.set_threshold(20_000, 10, 100)
        url = f"http://{network.authority(address, port)}"
        _Server(config, url, admission, settings.drain_timeout).run([listener])


def exposure_warning(address: str, keys: Keys) -> str | None:
    if keys or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"warning: anyone who can reach {address} may use the gateway, because it has no API key; "
        f"set ${KEY_VARIABLE} or --api-key-file"
    )


def _listen(address: str, port: int, client_timeout: int) -> socket.socket:
    """Connections inherit the listener's options."""
    listener = network.listen(address, port, "--port", BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a client that takes no data for this long, and that cancels its request.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, client_timeout * 1000)
    return listener


class _Server(connections.Server):
    """Sleeps until a signal, where uvicorn wakes ten times a second. A signal is a clean exit."""

    def __init__(self, config: uvicorn.Config, url: str, admission: Admission, drain_timeout: int) -> None:
        super().__init__(config)
        self._url, self._admission, self._drain_timeout = url, admission, drain_timeout
        self._stopping = asyncio.Event()
        self._interrupted = False
        self._phase = Phase.SERVING
        self._cleanup = ExitStack()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        with self._cleanup:
            await super().serve(sockets)

    async def main_loop(self) -> None:
        """It listens through the drain, so that probes and late clients get an answer."""
        if not self._cleanup.enter_context(closing(Heartbeat(self._obey))).is_supervised:
            print(f"{LISTENING} {self._url}", flush=True)
        await self._stopping.wait()
        deadline = self._loop.time() + self._drain_timeout
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._admission.idle.wait()
        self._admission.fail_open_requests()
        # A slow reader may be behind an answer that is complete.
        left = min(self._drain_timeout, int(deadline - self._loop.time()))
        self.config.timeout_graceful_shutdown = max(FLUSH_SECONDS, left)
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._stop, sig)

    def _obey(self, phase: Phase) -> Status:
        if phase != self._phase:
            self._phase = phase
            self._loop.call_soon_threadsafe(self._enter, phase)
        return Status(phase, has_open_requests=not self._admission.idle.is_set())

    def _enter(self, phase: Phase) -> None:
        self._admission.is_restarting = phase in (Phase.ABORTING, Phase.RESTARTING)
        if phase == Phase.DRAINING:
            self._admission.refuse_new_requests()
        elif phase in (Phase.CLOSING, Phase.EXPIRED):
            self._stop(signal.SIGTERM if phase == Phase.CLOSING else signal.SIGINT)

    def _stop(self, sig: int) -> None:
        self._admission.refuse_new_requests()
        self._stopping.set()
        if sig == signal.SIGINT:
            self.force_exit = self.should_exit or self._interrupted
            self._interrupted = True
            self._drain_timeout = 0
            self._admission.fail_open_requests()
