"""The run's files. Each result is a line of JSON, written at once so that it outlives its stage."""

import json
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILES = RESULTS, REPORT, LOG, TILES, PROFILE = (
    "results.jsonl",
    "report.md",
    "log.txt",
    "tiles.json",
    "profile.txt",
)
Row = dict[str, Any]


@dataclass(frozen=True)
class Results:
    folder: Path
    stage: str

    def add(self, name: str, **values: Any) -> None:
        with (self.folder / RESULTS).open("a") as file:
            file.write(json.dumps({"stage": self.stage, "name": name} | values) + "\n")

    def read(self) -> list[Row]:
        return [json.loads(line) for line in (self.folder / RESULTS).read_text().splitlines()]

    @contextmanager
    def row(self, name: str) -> Iterator[Row]:
        """Saves what the block puts in it. An error is saved too, and the stage goes on."""
        values: Row = {}
        began = time.monotonic()
        print(f"{self.stage}: {name}")
        try:
            yield values
        except Exception as error:
            traceback.print_exc()
            values["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        self.add(name, **values, seconds=time.monotonic() - began)
