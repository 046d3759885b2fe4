"""Runs a real TorchServe on free loopback ports."""

import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil

from tests.support.serving import START_SECONDS, ended_if_we_die, free_ports, wait_for

TORCHSERVE = (sys.executable, "-c", "from ts.model_server import start; start()")


@contextlib.contextmanager
def torchserve(store, folder):
    """Yields clients of its `inference` and `management` APIs, and `load`. It writes only in `folder`."""
    inference, management, metrics, grpc, grpc_management, workers = free_ports(6)
    settings = {
        "inference_address": f"http://127.0.0.1:{inference}",
        "management_address": f"http://127.0.0.1:{management}",
        "metrics_address": f"http://127.0.0.1:{metrics}",
        "grpc_inference_address": "127.0.0.1",
        "grpc_management_address": "127.0.0.1",
        "grpc_inference_port": grpc,
        "grpc_management_port": grpc_management,
        "initial_worker_port": workers,
        "disable_system_metrics": "true",
        "vmargs": "-Xmx256m -XX:TieredStopAtLevel=1",
    }
    (folder / "config.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    flags = ["--start", "--foreground", "--ncs", "--disable-token-auth", "--enable-model-api"]
    flags += ["--ts-config=config.properties", f"--model-store={store}"]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"TMPDIR": str(folder), "TEMP": str(folder), "PYTHONPATH": paths}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*TORCHSERVE, *flags], cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
    clients = {
        name: httpx.Client(base_url=settings[f"{name}_address"], timeout=START_SECONDS, trust_env=False)
        for name in ("inference", "management")
    }

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return clients["management"].get("/models").is_success

    def load(archive, **options):
        reply = clients["management"].post(
            "/models", params={"url": archive, "initial_workers": 1, **options}
        )
        assert reply.is_success, reply.text + (folder / "log").read_text()

    try:
        wait_for(is_up, START_SECONDS)
        (java,) = psutil.Process(process.pid).children()
        with ended_if_we_die(java):
            yield SimpleNamespace(**clients, load=load)
    finally:
        for client in clients.values():
            client.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
