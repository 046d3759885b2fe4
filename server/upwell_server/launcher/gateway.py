"""Runs `upwell gateway` beside Triton."""

import sys
import threading

from upwell_server.chat.settings import REDIS_VARIABLE
from upwell_server.gateway.settings import LISTENING, GatewaySettings
from upwell_server.launcher.supervisor import Child, Supervisor
from upwell_server.launcher.triton_log import show


def start_gateway(
    supervisor: Supervisor, settings: GatewaySettings, address: str, port: int, triton_url: str
) -> tuple[Child, threading.Event]:
    """The event is set once it listens."""
    given, listening = settings.to_dict(), threading.Event()
    # Every user of the machine can read a command line, and the URL may hold a password.
    environment = {REDIS_VARIABLE: given.pop("redis")} if "redis" in given else {}
    command = [sys.executable, "-P", "-m", "upwell_server", "gateway"]
    for name, value in (given | {"url": triton_url, "host": address, "port": port}).items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))

    def take(line: str) -> None:
        if line.startswith(LISTENING):
            listening.set()
        else:
            show(line)

    return supervisor.start("The gateway", command, environment, take), listening
