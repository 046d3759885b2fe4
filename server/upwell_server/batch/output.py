"""The output file, which is also the record of how far the job has come.

Record N answers row N, and records are only ever appended. So there is no counter to fall out of step: a
resumed job checks each record against its row and goes on from there. The progress file beside the output
only says which job that is.
"""

import fcntl
import itertools
import json
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upwell_client.task_store import Model
from upwell_server.batch.errors import BatchError, Outcome, difference
from upwell_server.batch.layouts import layout_for, layout_of_suffix
from upwell_server.batch.openai_rows import llm_of
from upwell_server.batch.rows import Row, Rows

FORMAT = "upwell-batch"
VERSION = 2
# Version 1 knew a model by its name alone, applied two fields, and wrote JSONL under any suffix.
FROM_VERSION_1 = {"revision": "", "settings": ["max_tokens", "sampling_parameters"], "layout": "jsonl"}
AFRESH = "To start afresh, delete the output or choose another"

log = logging.getLogger(__name__)


def begun_with(output: Path) -> list[str] | None:
    """The fields that the output's rows had applied as settings. The rest must be treated alike."""
    progress = _read_progress(_progress_path(output))
    return progress["settings"] if progress and output.is_file() and output.stat().st_size else None


class Output:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"the output must be a regular file, and {path} is not")
        self.path, self._progress_path = path, _progress_path(path)
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BatchError(f"another job is writing to {path}") from None
        self.written = self.failed = 0

    def close(self) -> None:
        self._file.close()

    def resume(self, rows: Rows, digest: str, options: dict[str, Any], settings: set[str]) -> Iterator[Row]:
        """Returns the rows that have no record yet. `digest` is the input's."""
        earlier = _read_progress(self._progress_path)
        change = self._change(earlier, digest, options)
        is_empty = not self._file.seek(0, os.SEEK_END)
        if change and not is_empty:
            raise BatchError(f"{change}. {AFRESH}")
        if earlier and not change and (not is_empty or earlier["settings"] == sorted(settings)):
            self._progress = earlier
        else:
            self._progress = {"format": FORMAT, "version": VERSION, "job": secrets.token_hex(16)}
            self._progress |= {"model": None, "revision": "", "input_sha256": digest, "options": options}
            self._progress |= {"settings": sorted(settings), "layout": layout_of_suffix(self.path)}
        self._layout = layout_for(self._progress["layout"], list(rows.names))
        if prefix := self._layout.prefix:
            log.info("The input has a field named result or error, so ours start with %s.", prefix)
        return self._skip_written(iter(rows))

    @property
    def job_id(self) -> str:
        return str(self._progress["job"])

    @property
    def model(self) -> Model | None:
        name = self._progress["model"]
        return None if name is None else Model(name, self._progress["revision"])

    def check_model(self, model: Model) -> None:
        if not (self.written and (earlier := self.model)) or earlier == model:
            return
        if earlier.name != model.name or earlier.revision:
            raise BatchError(f"{self.path} was begun with {difference(earlier, model)}. {AFRESH}")
        log.warning("%s has no revision, so only the model's name is checked.", self._progress_path)

    def record_model(self, model: Model) -> None:
        if self._progress["revision"]:
            # With a new id, the job collects nothing that the earlier model has left in Redis.
            self._progress["job"] = secrets.token_hex(16)
        self._progress |= {"model": model.name, "revision": model.revision}
        self._save_progress()

    @property
    def adapters(self) -> dict[str, str]:
        """The digest of each that has answered. An empty one is for a row's `model` that named no adapter."""
        return dict(self._progress.get("adapters", {})) if self.written else {}

    def check_adapter(self, name: str, digest: str | None) -> None:
        """`digest` is None if there is no such adapter now."""
        if (earlier := self.adapters.get(name, digest)) != digest and (earlier or digest):
            self._progress["job"] = secrets.token_hex(16)  # Or it would collect the same outcome again.
            self._save_progress()
            if not digest:
                raise BatchError(f"{self.path} was begun with the adapter {name}, which is gone")
            before = f"revision {earlier}" if earlier else "the base model"
            raise BatchError(
                f"{self.path} was begun with other weights for the adapter {name} ({before}, not {digest}). "
                f"{AFRESH}"
            )

    def _record_adapter(self, row: Row, outcome: Outcome) -> None:
        if "adapter" in (error := outcome.get("error", {})):
            self.check_adapter(error["adapter"], None)
        if not (result := outcome.get("result")) or isinstance(row.request, Exception):
            return
        if name := result.get("adapter") or llm_of(row.request):
            self.check_adapter(name, digest := result.get("adapter_revision", ""))
            if name not in self.adapters:
                self._progress["adapters"] = self.adapters | {name: digest}
                self._save_progress()

    def _save_progress(self) -> None:
        draft = self._progress_path.with_name(f".{self._progress_path.name}.draft")
        # It holds the system message and the template, so it is no more public than the output.
        mode = os.fstat(self._file.fileno()).st_mode & 0o666
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            json.dump(self._progress, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._progress_path)

    def write(self, row: Row, outcome: Outcome) -> None:
        if not self.written:
            self._progress.pop("adapters", None)
        self._record_adapter(row, outcome)
        self._file.write((b"" if self.written else self._layout.header) + self._layout.spell(row, outcome))
        self._file.flush()
        self.written += 1
        self.failed += "error" in outcome

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def _change(self, earlier: dict[str, Any] | None, digest: str, options: dict[str, Any]) -> str | None:
        if earlier is None:
            return (
                f"{self.path} exists, and there is no {self._progress_path.name} to show that a job wrote it"
            )
        if earlier["input_sha256"] != digest:
            return f"the input has changed since {self.path} was begun"
        for name in earlier["options"] | options:
            before, now = (json.dumps(each.get(name)) for each in (earlier["options"], options))
            if before != now:
                return f"the options have changed since {self.path} was begun: {name} was {before:.200}"
        return None

    def _skip_written(self, rows: Iterator[Row]) -> Iterator[Row]:
        layout, end, line = self._layout, 0, 1
        self._file.seek(0)
        try:
            if (start := self._file.read(len(layout.header))) != layout.header:
                _check_torn(start + self._file.read(), layout.header, is_whole=True)
            line += start.count(b"\n")
            for record in layout.split(self._file):
                if (row := next(rows, None)) is None:
                    raise ValueError
                head = layout.head(row)
                if not record.endswith(b"\n"):
                    _check_torn(record, head, is_whole=False)
                    rows = itertools.chain([row], rows)
                    break
                if not record.startswith(head):
                    raise ValueError
                self.failed += layout.has_failed(row, record[len(head) :])
                self.written += 1
                end, line = self._file.tell(), line + record.count(b"\n")
        except ValueError:
            raise BatchError(
                f"line {line} of {self.path} is not what this job wrote. Remove that line "
                f"and those after it to go on. {AFRESH}"
            ) from None
        if end < self._file.seek(0, os.SEEK_END):
            self._file.truncate(end)
        return rows


def _check_torn(found: bytes, expected: bytes, is_whole: bool) -> None:
    """A write was cut short. After a power cut, what it did not reach may read as zeros."""
    if not expected.startswith(found.rstrip(b"\0")[: None if is_whole else len(expected)]):
        raise ValueError


def _progress_path(output: Path) -> Path:
    return Path(f"{output.resolve()}.progress")


def _read_progress(path: Path) -> dict[str, Any] | None:
    try:
        progress = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        progress = None
    match progress:
        case {"format": str(format), "version": int(version)} if format == FORMAT and version > VERSION:
            raise BatchError(f"{path} has version {version}, but this Upwell reads up to {VERSION}")
        case {"version": 1}:
            progress |= FROM_VERSION_1 | {"version": VERSION}
    match progress:
        case {
            "version": 2,
            "job": str(),
            "model": str() | None,
            "revision": str(),
            "input_sha256": str(),
            "options": dict(),
            "settings": list(),
            "layout": "jsonl" | "csv" | "tsv",
        }:
            return dict(progress)
    raise BatchError(f"{path} is damaged, or not a job's progress file; move it away")
