"""The folder from which an interrupted distillation carries on.

run.json             the format's version, and the models, data and options of the run
lessons.safetensors  what was prepared once: the training tokens, or a classifier teacher's logits
state.safetensors    the step, the weights trained so far and the optimiser's moments
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from upwell_export.compression.output import write_json
from upwell_export.errors import ExportError

FORMAT, VERSION = "upwell-distillation", 1
RUN, LESSONS, STATE, PARTIAL = "run.json", "lessons.safetensors", "state.safetensors", "partial"
SECONDS_BETWEEN_SAVES = 300.0


class Checkpoint:
    def __init__(self, folder: Path, interval: float) -> None:
        self.folder, self.interval = folder, interval

    def lessons(self, prepare: Callable[[], Tensor]) -> Tensor:
        if kept := self._read(LESSONS):
            return kept["lessons"]
        prepared = prepare()
        self._write(LESSONS, lambda path: save_file({"lessons": prepared.contiguous()}, path))
        return prepared

    def state(self) -> dict[str, Tensor]:
        """Empty before the first save."""
        return self._read(STATE)

    def save(self, state: dict[str, Tensor]) -> None:
        tensors = {name: tensor.detach().contiguous() for name, tensor in state.items()}
        self._write(STATE, lambda path: save_file(tensors, path))

    def refusal(self, problem: str) -> ExportError:
        return ExportError(f"The checkpoint {self.folder} {problem}. Remove it to start again.")

    def claim(self, run: dict[str, Any]) -> None:
        if (self.folder / RUN).exists():
            saved = self._saved_run()
            if not (changed := [name for name in run if saved.get(name) != run[name]]):
                return
            if (self.folder / STATE).exists():
                name = changed[0]
                was = f"{name} {saved.get(name)}, not {run[name]}" if name[0] == "-" else f"different {name}"
                raise self.refusal(f"is of a run with {was}. Repeat that run's command to resume it")
        elif any(path.name != PARTIAL for path in self.folder.iterdir()):
            raise ExportError(f"{self.folder} is needed for checkpoints, and holds other files. Move it.")
        self.clear()
        self._write(RUN, lambda path: write_json(path, {"format": FORMAT, "version": VERSION, "run": run}))

    def clear(self) -> None:
        for name in (PARTIAL, STATE, LESSONS, RUN):
            (self.folder / name).unlink(missing_ok=True)

    def _saved_run(self) -> dict[str, Any]:
        try:
            saved = json.loads((self.folder / RUN).read_bytes())
            if (saved["format"], saved["version"]) != (FORMAT, VERSION):
                raise self.refusal(f"has version {saved['version']}, and this Upwell reads version {VERSION}")
            return dict(saved["run"])
        except (ValueError, TypeError, KeyError) as error:
            raise self.refusal(f"has a damaged {RUN}") from error

    def _read(self, name: str) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / name) if (self.folder / name).exists() else {}
        except SafetensorError as error:
            raise self.refusal(f"has a damaged {name}") from error

    def _write(self, name: str, write: Callable[[Path], None]) -> None:
        """A power cut at any moment leaves the old file or the new one."""
        partial = self.folder / PARTIAL
        try:
            write(partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def open_checkpoint(folder: Path, run: dict[str, Any], interval: float) -> Iterator[Checkpoint]:
    """`run` is all that decides the result. The folder is removed if the block ends well."""
    if not interval >= 0:
        raise ExportError(f"--checkpoint-seconds must be at least 0, not {interval}.")
    checkpoint = Checkpoint(folder, interval)
    try:
        with _locked(folder):
            checkpoint.claim(run)
            finished = False
            try:
                yield checkpoint
                finished = True
            finally:
                if finished or not any((folder / name).exists() for name in (LESSONS, STATE)):
                    checkpoint.clear()
                    with suppress(OSError):  # Someone has put a file of their own there.
                        folder.rmdir()
    except (OSError, SafetensorError) as error:
        raise ExportError(f"Cannot keep a checkpoint in {folder}: {error}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ExportError(f"Another distillation is running with the checkpoint {folder}.") from None
        yield
    finally:
        os.close(handle)
