"""Runs a job: many rows at once, written in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from pathlib import Path

from upwell_engine.errors import InvalidArgument
from upwell_server.batch.backend import Backend, cancel_all, race
from upwell_server.batch.errors import BatchError, Outcome, failure
from upwell_server.batch.output import Output, begun_with
from upwell_server.batch.progress import Progress
from upwell_server.batch.recipe import SETTINGS, Recipe, StoredRequest
from upwell_server.batch.records import folded
from upwell_server.batch.rows import Row, Rows
from upwell_server.batch.source import Format, Source
from upwell_server.batch.submitter import Submitter
from upwell_server.batch.tables import Quotes

# How far the job runs ahead of its oldest unanswered row. This bounds its memory, and Redis's.
WINDOW_ROWS = 8192
WINDOW_CHARACTERS = 2**25
ROWS_BETWEEN_PAUSES = 64

Answer = Callable[[str, StoredRequest], Awaitable[Outcome]]
"""Takes a row's id and its request."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    recipe: Recipe
    format: Format | None = None
    encoding: str | None = None
    quotes: Quotes | None = None

    async def run(self, answerer: Backend | Submitter) -> str:
        """Closes `answerer`, and returns the summary."""
        async with aclosing(answerer):
            recipe = replace(self.recipe, begun_with=begun_with(self.output), folder=self.input.parent)
            source = Source(self.input, recipe.columns, self.format, self.encoding, self.quotes)
            with closing(source):
                rows = Rows(source, recipe)
                with closing(Output(self.output)) as output:
                    remaining = output.resume(rows, source.digest, self._options(), recipe.settings)
                    for note in [*source.notes, *_columns_told(list(rows.names), recipe)]:
                        log.info("%s", note)
                    await self._start(answerer, output, rows)
                    summary = await self._finish(answerer, rows.count, remaining, output)
        if output.failed == rows.count > 0:
            raise BatchError(f"every row failed. {summary}")
        return summary

    def _options(self) -> dict[str, object]:
        """All that decides what the output holds, but for the input and the model."""
        recipe = self.recipe
        wording = {name: getattr(recipe, name) for name in ("column", "template", "system", "chat", "images")}
        reading = {"format": self.format, "encoding": self.encoding}
        return wording | recipe.sampling | reading | {"data": sorted(map(folded, recipe.data)) or None}

    async def _start(self, answerer: Backend | Submitter, output: Output, rows: Rows) -> None:
        """Even a finished job needs this, or it would pass one model's answers off as another's."""
        is_finished = output.written == rows.count
        if isinstance(answerer, Submitter):
            model = await answerer.start(output.model if output.written else None, is_finished)
            try_out = answerer.try_out
        else:
            model, try_out = await answerer.start(), answerer.answer
        output.check_model(model)
        for name in [name for name, digest in output.adapters.items() if digest]:
            outcome = await try_out({"prompt": "Hi", "sampling": {"max_tokens": 1, "lora_name": name}})
            output.check_adapter(name, outcome.get("result", {}).get("adapter_revision"))
        if model == output.model or is_finished:
            return
        # A schema that does not compile, or a missing chat template, would otherwise fail every row.
        trial = self.recipe.ask("Hi", self.recipe.sampling | {"max_tokens": 1, "min_tokens": 0})
        if rows.needs_llm and (error := (await try_out(trial)).get("error")):
            raise BatchError(f"{model.name} cannot answer with these options: {error['message']}")
        output.record_model(model)

    async def _finish(
        self, answerer: Backend | Submitter, total: int, remaining: Iterator[Row], output: Output
    ) -> str:
        if output.written == total:
            return Progress(output, total).summary()
        if output.written:
            log.info("Resuming after row %s of %s.", f"{output.written:,}", f"{total:,}")

        def answer(id: str, request: StoredRequest) -> Awaitable[Outcome]:
            if isinstance(answerer, Submitter):
                return answerer.answer(f"{output.job_id}-{id}", request)
            return answerer.answer(request)

        with Progress(output, total) as progress:

            def write(row: Row, outcome: Outcome) -> None:
                output.write(row, outcome)
                progress.count(row, outcome)

            try:
                await race(answer_in_order(remaining, answer, write), answerer.watch())
            except (BatchError, OSError) as error:
                raise BatchError(
                    f"{error}\n{output.written:,} of {total:,} rows are written. "
                    "Once that is put right, the same command resumes the job."
                ) from None
        output.finish()
        return progress.summary()


def _columns_told(names: Sequence[str], recipe: Recipe) -> Iterator[str]:
    applied = [
        name for name in names if folded(name) in {*recipe.settings, folded(recipe.images or "") or None}
    ]
    yield f"Columns applied as each row's own settings: {', '.join(applied) or 'none'}."
    if not recipe.images and (picture := next((each for each in names if folded(each) == "image"), None)):
        yield f"The model is not shown the column {picture}. If it should be, add --images {picture}."
    if data := [
        name for name in names if folded(name) in SETTINGS.keys() - recipe.settings and name not in applied
    ]:
        yield f"Columns that stay data in this job: {', '.join(data)}."


async def answer_in_order(rows: Iterator[Row], answer: Answer, write: Callable[[Row, Outcome], None]) -> None:
    window: deque[tuple[Row, asyncio.Task[Outcome]]] = deque()
    characters = 0

    async def settle(row: Row) -> Outcome:
        if isinstance(row.request, InvalidArgument):
            return failure(row.request.code, row.request)
        return await answer(row.id, row.request)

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
