"""Runs the gateway on uvicorn."""

import asyncio
import gc
import ipaddress
import logging
import socket
from collections.abc import Sequence
from types import FrameType

import uvicorn

from upwell_server.gateway.app import create_app
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.settings import KEY_VARIABLE, LISTENING, GatewaySettings
from upwell_server.launcher import network

DRAIN_SECONDS = 25
# Longer than the minute for which load balancers reuse a connection.
KEEP_ALIVE_SECONDS = 75

log = logging.getLogger(__name__)


def run(urls: Sequence[str], host: str, port: int, settings: GatewaySettings) -> None:
    """Serves until SIGINT or SIGTERM, then lets open requests finish."""
    logging.basicConfig(format="upwell gateway: %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    keys, address = Keys(settings.api_key_file), network.resolve(host)
    network.require_free(address, {"--port": port})
    config = uvicorn.Config(
        create_app(urls, settings, keys),
        # Unlike httptools, h11 limits the size of headers.
        http="h11",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    if warning := exposure_warning(address, keys):
        log.warning("%s", warning)
    with _listen(address, port, settings.client_timeout) as listener:
        # What is imported stays for good, and scanning it would pause every stream.
        gc.freeze()
        _Server(config, f"http://{network.authority(address, port)}").run([listener])


def exposure_warning(address: str, keys: Keys) -> str | None:
    if keys or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"warning: anyone who can reach {address} may use the gateway, because it has no API key; "
        f"set ${KEY_VARIABLE} or --api-key-file"
    )


def _listen(address: str, port: int, client_timeout: int) -> socket.socket:
    """Connections inherit the listener's options."""
    listener = socket.create_server(
        (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a client that takes no data for this long, and that cancels its request.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, client_timeout * 1000)
    return listener


class _Server(uvicorn.Server):
    """Sleeps until a signal, where uvicorn wakes ten times a second. A signal is a clean exit."""

    def __init__(self, config: uvicorn.Config, url: str) -> None:
        super().__init__(config)
        self._url = url
        self._stopping = asyncio.Event()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().serve(sockets)

    async def main_loop(self) -> None:
        print(f"{LISTENING} {self._url}", flush=True)
        await self._stopping.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit, self.should_exit = self.should_exit, True
        self._loop.call_soon_threadsafe(self._stopping.set)
