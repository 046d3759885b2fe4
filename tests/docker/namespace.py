"""Runs a server in a network of its own, with loopback alone, so that it may bind every address."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.serving import Server, ended_if_we_die

# Anyone but root needs a user namespace too.
_AS_ROOT = os.geteuid() == 0
_MAKE = ["unshare", "--net", *([] if _AS_ROOT else ["--map-root-user"])]
_ENTER = ["nsenter", "--net", *([] if _AS_ROOT else ["--user", "--preserve-credentials"])]
OUTSIDE = "127.0.0.2"
"""Stands for the container's address: a listener on 127.0.0.1 does not answer here."""


class Isolated(Server):
    def run(self, *command):
        command = [*_ENTER, f"--target={self.pid}", *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    def request(self, port, path, body=None, key=None):
        """The status, which is 0 if nothing listens, and the text."""
        options = ["-H", "Content-Type: application/json", "-d", json.dumps(body)] if body else []
        options += ["-H", f"Authorization: Bearer {key}"] if key else []
        url = f"http://{OUTSIDE}:{port}{path}"
        output = self.run("curl", "-s", "--noproxy", "*", "-w", "%{http_code}", *options, url).stdout
        return int(output[-3:]), output[:-3]

    def open_ports(self):
        """Those that listen beyond loopback."""
        listeners = [line.split()[3].rpartition(":") for line in self.run("ss", "-Hltn").stdout.splitlines()]
        assert listeners
        return {int(port) for address, _, port in listeners if "127.0.0.1" not in address}


@contextlib.contextmanager
def isolated(command, env):
    """Yields once `command`, which ends in `upwell serve`, is ready. `env` is its whole environment."""
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*_MAKE, "sh", "-c", script, "sh", *map(str, command)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        # It has no ports on this network.
        server = Isolated(process, [None] * 4, Path(log.name))
        try:
            with ended_if_we_die(process):
                server.wait_until_ready()
                yield server
        finally:
            # A second signal skips the seconds that Triton takes to unload.
            process.send_signal(signal.SIGTERM)
            server.stop(signal.SIGINT)
            print(server.log)
