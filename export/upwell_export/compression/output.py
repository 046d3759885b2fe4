"""Output that appears whole or not at all, and never over anything."""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from upwell_engine.checkpoints.hub import COMPANIONS
from upwell_export.errors import ExportError

SHARD_BYTES = 2_000_000_000


def require_new(output: Path) -> None:
    if os.path.lexists(output):
        raise ExportError(f"{output} exists already. Remove it, or choose another output.")


@contextmanager
def new_output(output: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder, which becomes `output` if the block ends well.

    Enter it before the long work, so that an output that cannot be written is refused first.
    """
    require_new(output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, and so on its file system, the result can appear in one rename.
        stage = tempfile.TemporaryDirectory(prefix=".upwell-partial-", dir=output.parent)
        with termination_unwinds(), stage as folder:
            staged = Path(folder, output.name)
            yield staged
            require_new(output)
            staged.rename(output)
    except (OSError, SafetensorError) as error:
        raise ExportError(f"Cannot write {output}: {error}") from error


@contextmanager
def termination_unwinds() -> Iterator[None]:
    """By default these signals end the process at once, and would leave staged files or servers behind."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def copy_companions(source: Path, folder: Path) -> None:
    """The tokenizer, the chat template and the generation config."""
    for name in COMPANIONS:
        if (source / name).is_file():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class CheckpointWriter:
    """Writes a Hugging Face folder, holding about one shard in memory."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self._waiting: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if sum(each.nbytes for each in self._waiting.values()) + tensor.nbytes > SHARD_BYTES:
                self._write_shard()
            self._waiting[name] = tensor.contiguous()
            self._bytes += tensor.nbytes

    def finish(self, config: Mapping[str, Any], companions_from: Path) -> None:
        self._write_shard()
        write_json(self.folder / "config.json", config)
        copy_companions(companions_from, self.folder)
        count = len(self._shards)
        files: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self.folder / f"shard-{index}").rename(self.folder / file)
            # safetensors makes files that only their owner can read.
            shutil.copymode(self.folder / "config.json", self.folder / file)
            files |= dict.fromkeys(names, file)
        if count > 1:
            listing = {"metadata": {"total_size": self._bytes}, "weight_map": files}
            write_json(self.folder / "model.safetensors.index.json", listing)

    def _write_shard(self) -> None:
        if self._waiting:
            save_file(self._waiting, self.folder / f"shard-{len(self._shards)}", metadata={"format": "pt"})
            self._shards.append(list(self._waiting))
            self._waiting = {}
