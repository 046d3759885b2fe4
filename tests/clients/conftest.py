"""`make test-clients` runs these in the clients' own environment. All share one server, which has a key."""

import importlib.util
import json
import os
import socketserver
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

if not importlib.util.find_spec("agents"):
    collect_ignore_glob = ["test_*.py"]
else:
    CALLS_OUT = []

    class Note(socketserver.StreamRequestHandler):
        def handle(self):
            CALLS_OUT.append(self.rfile.readline())

    # Whatever is meant for another host ends at this proxy, which passes nothing on.
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Note)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        os.environ[name] = os.environ[name.upper()] = f"http://127.0.0.1:{proxy.server_address[1]}"
    os.environ |= {
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "LANGSMITH_TRACING": "false",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    command = [os.environ["UPWELL_PYTHON"], "-m", "tests.clients.server", tmp_path_factory.mktemp("model")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        yield SimpleNamespace(**json.loads(process.stdout.readline()))
        process.communicate()


@pytest.fixture(autouse=True)
def nothing_calls_out():
    yield
    seen, CALLS_OUT[:] = list(CALLS_OUT), []
    assert seen == []
