"""The output file, which is also the record of how far the job has come.

Line N answers row N, and lines are only ever appended. So there is no counter to fall out of step: a
resumed job checks each line against its row and goes on from there. The progress file beside the output
only says which job that is.
"""

import fcntl
import itertools
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upwell_server.batch.errors import BatchError, Outcome
from upwell_server.batch.rows import Row, Rows

FORMAT = "upwell-batch"
VERSION = 1
AFRESH = "To start afresh, delete the output or choose another"


class Output:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"the output must be a regular file, and {path} is not")
        self.path = path
        real = path.resolve()
        self._progress_path = real.with_name(real.name + ".progress")
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BatchError(f"another job is writing to {path}") from None
        self.written = self.failed = 0

    def close(self) -> None:
        self._file.close()

    def resume(self, rows: Rows, digest: str, options: dict[str, Any]) -> Iterator[Row]:
        """Returns the rows that have no line yet. `digest` is the input's."""
        self._rows = rows
        earlier = self._read_progress()
        change = self._change(earlier, digest, options)
        if earlier and not change:
            self._progress = earlier
        elif self._file.seek(0, os.SEEK_END):
            raise BatchError(f"{change}. {AFRESH}")
        else:
            ours = {"format": FORMAT, "version": VERSION, "job": secrets.token_hex(16), "model": None}
            self._progress = ours | {"input_sha256": digest, "options": options}
        remaining = self._skip_written(iter(rows))
        self._save_progress()
        return remaining

    @property
    def job_id(self) -> str:
        return str(self._progress["job"])

    def answer_with(self, model: str) -> None:
        earlier = self._progress["model"]
        if earlier == model:
            return
        if self.written and earlier is not None:
            raise BatchError(f"{self.path} was begun with the model {earlier}, not {model}. {AFRESH}")
        self._progress["model"] = model
        self._save_progress()

    def write(self, row: Row, outcome: Outcome) -> None:
        self._file.write(self._rows.spell(row, outcome))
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
        self._file.seek(0)
        end = 0
        for line in self._file:
            row = next(rows, None)
            try:
                if row is None:
                    raise ValueError
                if not line.endswith(b"\n"):
                    # A write was cut short. After a power cut, what it did not reach may read as zeros.
                    if not row.head.startswith(line.rstrip(b"\0")[: len(row.head)]):
                        raise ValueError
                    self._file.truncate(end)
                    return itertools.chain([row], rows)
                self.failed += self._rows.has_failed(row, line)
            except ValueError:
                raise BatchError(
                    f"line {self.written + 1} of {self.path} is not what this job wrote. Remove that line "
                    f"and those after it to go on. {AFRESH}"
                ) from None
            self.written += 1
            end += len(line)
        return rows

    def _read_progress(self) -> dict[str, Any] | None:
        try:
            progress = json.loads(self._progress_path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            progress = None
        match progress:
            case {"format": str(format), "version": int(version)} if format == FORMAT and version > VERSION:
                raise BatchError(
                    f"{self._progress_path} has version {version}, but this Upwell reads up to {VERSION}"
                )
            case {"version": 1, "job": str(), "model": _, "input_sha256": str(), "options": dict()}:
                return dict(progress)
        raise BatchError(f"{self._progress_path} is damaged, or not a job's progress file; move it away")

    def _save_progress(self) -> None:
        draft = self._progress_path.with_name(f".{self._progress_path.name}.draft")
        # It holds the system message and the template, so it is no more public than the output.
        mode = os.fstat(self._file.fileno()).st_mode & 0o666
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            json.dump(self._progress, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._progress_path)
