"""Runs a job: many rows at once, written in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass
from pathlib import Path

from upwell_engine.errors import InvalidArgument
from upwell_server.batch.backend import Backend, cancel_all, race
from upwell_server.batch.errors import BatchError, Outcome, failure
from upwell_server.batch.output import Output
from upwell_server.batch.progress import Progress
from upwell_server.batch.recipe import Recipe, Request
from upwell_server.batch.rows import Row, Rows
from upwell_server.batch.source import Format, Source
from upwell_server.batch.submitter import Submitter

# How far the job runs ahead of its oldest unanswered row. This bounds its memory, and Redis's.
WINDOW_ROWS = 8192
WINDOW_CHARACTERS = 2**25
ROWS_BETWEEN_PAUSES = 64

Answer = Callable[[int, Request], Awaitable[Outcome]]
"""Takes a row's line number and its request."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    recipe: Recipe
    format: Format | None = None
    encoding: str | None = None

    async def run(self, answerer: Backend | Submitter) -> str:
        """Closes `answerer`, and returns the summary."""
        async with aclosing(answerer):
            with closing(Source(self.input, self.recipe.columns, self.format, self.encoding)) as source:
                rows = Rows(source, self.recipe)
                with closing(Output(self.output)) as output:
                    remaining = output.resume(rows, source.digest, self._options())
                    return await self._finish(answerer, rows, remaining, output)

    def _options(self) -> dict[str, object]:
        """All that decides what the output holds, but for the input and the model."""
        wording = {name: value for name, value in vars(self.recipe).items() if name != "sampling"}
        return wording | self.recipe.sampling | {"format": self.format, "encoding": self.encoding}

    async def _finish(
        self, answerer: Backend | Submitter, rows: Rows, remaining: Iterator[Row], output: Output
    ) -> str:
        if output.written == rows.count:
            return Progress(output, rows.count).summary()
        if rows.prefix:
            log.info("The input has a field named result or error, so ours start with %s.", rows.prefix)
        if output.written:
            log.info("Resuming after row %s of %s.", f"{output.written:,}", f"{rows.count:,}")
        answer = await self._start(answerer, output)
        with Progress(output, rows.count) as progress:

            def write(row: Row, outcome: Outcome) -> None:
                if isinstance(answerer, Submitter) and "result" in outcome:
                    _check_workers_model(outcome["result"]["model"], answerer, output)
                output.write(row, outcome)
                progress.count(row, outcome)

            try:
                await race(answer_in_order(remaining, answer, write), answerer.watch())
            except (BatchError, OSError) as error:
                raise BatchError(
                    f"{error}\n{output.written:,} of {rows.count:,} rows are written. "
                    "Once that is put right, the same command resumes the job."
                ) from None
        output.finish()
        return progress.summary()

    async def _start(self, answerer: Backend | Submitter, output: Output) -> Answer:
        if isinstance(answerer, Submitter):
            return lambda line, request: answerer.answer(f"{output.job_id}-{line}", request)
        await answerer.start()
        output.answer_with(answerer.model)
        # A schema that does not compile, or a missing chat template, would otherwise fail every row.
        trial = self.recipe.ask("Hi", self.recipe.sampling | {"max_tokens": 1, "min_tokens": 0})
        if error := (await answerer.answer(trial)).get("error"):
            raise BatchError(f"{answerer.model} cannot answer with these options: {error['message']}")
        return lambda line, request: answerer.answer(request)


def _check_workers_model(model: str, submitter: Submitter, output: Output) -> None:
    """Workers come and go, so only a result can tell which model they have."""
    try:
        output.answer_with(model)
    except BatchError as error:
        submitter.discard_outcomes()
        raise BatchError(f"a worker has another model: {error}") from None


async def answer_in_order(rows: Iterator[Row], answer: Answer, write: Callable[[Row, Outcome], None]) -> None:
    window: deque[tuple[Row, asyncio.Task[Outcome]]] = deque()
    characters = 0

    async def settle(row: Row) -> Outcome:
        if isinstance(row.request, InvalidArgument):
            return failure(row.request.code, row.request)
        return await answer(row.line, row.request)

    async def write_oldest() -> int:
        row, task = window[0]
        write(row, await task)
        window.popleft()
        return row.size

    try:
        for count, row in enumerate(rows, 1):
            window.append((row, asyncio.create_task(settle(row))))
            characters += row.size
            if count % ROWS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
            while window and (
                window[0][1].done() or len(window) >= WINDOW_ROWS or characters > WINDOW_CHARACTERS
            ):
                characters -= await write_oldest()
        while window:
            await write_oldest()
    finally:
        await cancel_all([task for _, task in window])
