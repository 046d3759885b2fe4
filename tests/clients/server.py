"""Serves the scripted model from Upwell's own environment, until its input closes."""

import json
import sys

from tests.clients.script import REPLIES
from tests.support.reciter import write_reciter
from tests.support.serving import serve

KEY, MODEL = "sk-clients-4e1d", "scripted"

if __name__ == "__main__":
    folder = write_reciter(sys.argv[1], replies=REPLIES)
    with serve(folder, "--served-model-name", MODEL, gateway=True, env={"UPWELL_API_KEY": KEY}) as server:
        print(
            json.dumps({"url": server.gateway_url, "key": KEY, "model": MODEL, "folder": folder}), flush=True
        )
        sys.stdout = sys.stderr
        sys.stdin.read()
