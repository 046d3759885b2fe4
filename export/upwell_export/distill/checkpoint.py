"""The folder from which an interrupted distillation carries on.

run.json             the format's version, and the models, data and options of the run
lessons.safetensors  what was prepared once: the training tokens, or a classifier teacher's logits
state.safetensors    the step, the weights trained so far and the optimiser's moments
partial/             a file that is being written
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from upwell_export.compression.output import write_json
from upwell_export.distill.recipe import Spell, as_flag
from upwell_export.errors import ExportError

FORMAT, VERSION = "upwell-distillation", 1
RUN, LESSONS, STATE, PARTIAL = "run.json", "lessons.safetensors", "state.safetensors", "partial"
SECONDS_BETWEEN_SAVES = 300.0
# The entries of a run that are not options. Their values would tell a person nothing.
INPUTS = {"teacher": "another teacher", "student": "another student", "data": "different data"}


class Checkpoint:
    def __init__(self, folder: Path, interval: float, spell: Spell) -> None:
        self.folder, self.interval, self._spell = folder, interval, spell

    def lessons(self, prepare: Callable[[], Tensor]) -> Tensor:
        if (self.folder / LESSONS).exists():
            if (kept := self._read(LESSONS).get("lessons")) is None:
                raise self.refusal(f"has a damaged {LESSONS}")
            return kept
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
                was = f"{self._spell(name)} {saved.get(name)}, not {run[name]}"
                was = INPUTS.get(name, was)
                raise ExportError(
                    f"The checkpoint {self.folder} is of a run with {was}. "
                    "Repeat that run to resume it, or remove the checkpoint to start again."
                )
        elif any(path.name != PARTIAL for path in self.folder.iterdir()):
            raise ExportError(f"{self.folder} is needed for checkpoints, and holds other files. Move it.")
        self.clear()
        self._write(RUN, lambda path: write_json(path, {"format": FORMAT, "version": VERSION, "run": run}))

    def clear(self) -> None:
        shutil.rmtree(self.folder / PARTIAL, ignore_errors=True)
        for name in (STATE, LESSONS, RUN):
            (self.folder / name).unlink(missing_ok=True)

    def _saved_run(self) -> dict[str, Any]:
        try:
            saved = json.loads((self.folder / RUN).read_bytes())
            if saved["format"] != FORMAT:
                raise ValueError
            if saved["version"] != VERSION:
                raise self.refusal(f"has version {saved['version']}, and this Upwell reads version {VERSION}")
            return dict(saved["run"])
        except (ValueError, TypeError, KeyError) as error:
            raise self.refusal(f"has a damaged {RUN}") from error

    def _read(self, name: str) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / name) if (self.folder / name).exists() else {}
        except SafetensorError as error:
            raise self.refusal(f"has a damaged {name}") from error
        except OSError as error:
            raise ExportError(f"Cannot read {self.folder / name}: {error}") from error

    def _write(self, name: str, write: Callable[[Path], None]) -> None:
        """A power cut at any moment leaves the old file or the new one."""
        # A folder, because safetensors writes under a random name first, which a kill would leave behind.
        stage = self.folder / PARTIAL
        shutil.rmtree(stage, ignore_errors=True)
        try:
            with _blaming(self.folder):
                stage.mkdir()
                write(stage / name)
                with (stage / name).open("rb") as file:
                    os.fsync(file.fileno())
                (stage / name).replace(self.folder / name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def open_checkpoint(
    folder: Path, run: dict[str, Any], interval: float, spell: Spell = as_flag
) -> Iterator[Checkpoint]:
    """`run` is all that decides the result. The folder is removed if the block ends well."""
    if not interval >= 0:
        raise ExportError(f"--checkpoint-seconds must be at least 0, not {interval}.")
    checkpoint = Checkpoint(folder, interval, spell)
    with ExitStack() as held:
        with _blaming(folder):
            folder.mkdir(parents=True, exist_ok=True)
            held.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ExportError(f"Another distillation is running with the checkpoint {folder}.") from None
            checkpoint.claim(run)
        finished = False
        try:
            yield checkpoint
            finished = True
        finally:
            if finished or not any((folder / name).exists() for name in (LESSONS, STATE)):
                with suppress(OSError):  # Someone has put a file of their own there.
                    checkpoint.clear()
                    folder.rmdir()


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ExportError(f"Cannot keep a checkpoint in {folder}: {error}") from error
