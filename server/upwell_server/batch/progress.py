"""What a job shows on standard error: a bar on a terminal, a line now and then in a log, and a summary."""

import logging
import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console

from upwell_server.batch.errors import Outcome
from upwell_server.batch.output import Output
from upwell_server.batch.rows import Row

BAR_SECONDS = 0.25
LINE_SECONDS = 30.0

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, output: Output, total: int) -> None:
        self._output, self._total, self._earlier = output, total, output.written
        self._began = self._shown = time.monotonic()
        self._tokens = 0
        self._has_warned = False
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task(self._status(), total=total, completed=output.written)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def count(self, row: Row, outcome: Outcome) -> None:
        if "result" in outcome:
            self._tokens += outcome["result"]["completion_tokens"]
        elif not self._has_warned:
            self._has_warned = True
            log.warning("Line %d failed, and the job goes on: %s", row.kept.line, outcome["error"]["message"])
        now = time.monotonic()
        if now - self._shown >= (LINE_SECONDS if self._bar.disable else BAR_SECONDS):
            self._shown = now
            if self._bar.disable:
                log.info("%s", self._status())
            else:
                self._bar.update(self._task, description=self._status(), completed=self._output.written)

    def summary(self) -> str:
        output, seconds = self._output, time.monotonic() - self._began
        text = f"{output.path} has {output.written:,} rows: {output.written - output.failed:,} answered"
        text += f", {output.failed:,} failed."
        if output.model:
            text += f" The model is {output.model.name}."
        if rows := output.written - self._earlier:
            text += f" This run did {rows:,} in {_clock(seconds)}, at {rows / seconds:,.1f} rows/s"
            text += f" and {self._tokens / seconds:,.0f} tokens/s."
        return text

    def _status(self) -> str:
        output = self._output
        text = f"{output.written:,}/{self._total:,} rows, {output.failed:,} failed"
        if rows := output.written - self._earlier:
            rate = rows / (time.monotonic() - self._began)
            text += f", {rate:,.1f} rows/s, {_clock((self._total - output.written) / rate)} left"
        return text


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
