"""Packs the Triton models of one export into a TorchServe model archive."""

import contextlib
import fcntl
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from upwell_export import repository
from upwell_export.errors import ExportError
from upwell_export.triton_models import TritonModel

# TorchServe looks for a class that the handler's own file defines.
HANDLER_PY = """from upwell_server.artifacts.torchserve import handler


class Handler(handler.Handler):
    pass
"""


def publish(store: Path, models: list[TritonModel], artifact_folder: Path) -> tuple[int, Path]:
    """Adds NAME.mar, or NAME-v2.mar and so on, wholly or not at all. Returns the version and the file."""
    name = models[0].config.name
    store.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = os.open(store, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        taken = (re.fullmatch(rf"{re.escape(name)}(?:-v(\d+))?\.mar", path.name) for path in store.iterdir())
        version = 1 + max((int(match[1] or 1) for match in taken if match), default=0)
        stage = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".export-", dir=store)))
        repository.publish(stage / "files" / "models", models, artifact_folder)
        archive = _pack(stage.resolve(), name, version, models[0].config.max_batch_size or 1)
        return version, archive.rename(store / (f"{name}-v{version}.mar" if version > 1 else archive.name))


def _pack(stage: Path, name: str, version: int, batch_size: int) -> Path:
    # One worker already uses every core. A timeout kills the worker with its whole batch, so it is long.
    config = {"minWorkers": 1, "maxWorkers": 1, "responseTimeout": 600}
    config |= {"batchSize": batch_size, "maxBatchDelay": 5}
    (stage / "model-config.yaml").write_text(json.dumps(config))
    (stage / "handler.py").write_text(HANDLER_PY)
    (scratch := stage / "scratch").mkdir()
    # The archiver deletes $TMPDIR/NAME, whatever that holds, and reads commas and wildcards in a path.
    # So it gets a process of its own, with a private TMPDIR and relative paths.
    command = [sys.executable, "-P", "-m", "model_archiver.model_packaging", f"--model-name={name}"]
    command += [f"--version={version}", "--handler=handler.py", "--config-file=model-config.yaml"]
    command += ["--extra-files=files", "--archive-format=zip-store"]
    environment = os.environ | {"TMPDIR": str(scratch)}
    done = subprocess.run(command, cwd=stage, env=environment, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise ExportError(f"torch-model-archiver failed: {cause}")
    return stage / f"{name}.mar"
