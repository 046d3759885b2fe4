"""The order in which a server that has been serving winds down."""

import signal
import time
from contextlib import suppress

from upwell_server.launcher.drain import Drain
from upwell_server.launcher.supervisor import Child, Supervisor
from upwell_server.launcher.triton_log import show

FAILING_SECONDS = 1.5
"""For the errors of the requests that ran out of time to reach their clients."""
QUIET_SECONDS = 0.25
"""Between two steps of an ensemble, no model has the request."""


def drain(supervisor: Supervisor, gateway: Child | None, deadline: float) -> None:
    """Refuses new requests, and waits for open ones. Those still open at `deadline` get an error."""
    last_busy = time.monotonic()

    def tell_gateway(number: int) -> None:
        if gateway:
            gateway.process.send_signal(number)

    def gateway_has_ended() -> bool:
        return gateway is None or gateway.has_ended()

    def models_have_finished() -> bool:
        nonlocal last_busy
        if not models.is_idle():
            last_busy = time.monotonic()
        return time.monotonic() - last_busy > QUIET_SECONDS

    # On a full disk, or with the directory gone, the server must still stop.
    with suppress(OSError):
        models = Drain(supervisor.directory)
        models.begin()
        # It stays for now, to answer liveness probes while Triton's own clients finish.
        tell_gateway(signal.SIGUSR1)
        if (seconds := deadline - time.monotonic()) > 0 and not models.is_idle():
            show(f"upwell: open requests have {seconds:.0f} s to finish; Ctrl-C ends them now")
        supervisor.linger(models_have_finished, deadline)
        tell_gateway(signal.SIGTERM)
        supervisor.linger(gateway_has_ended, deadline)
        models.expire()
        tell_gateway(signal.SIGINT)
        supervisor.linger(
            lambda: models_have_finished() and gateway_has_ended(), time.monotonic() + FAILING_SECONDS
        )
