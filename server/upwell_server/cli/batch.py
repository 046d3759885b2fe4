"""`upwell batch`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from upwell_client.task_store import DEFAULT_TTL
from upwell_engine.options import json_object
from upwell_server.batch.backend import Backend
from upwell_server.batch.errors import BatchError
from upwell_server.batch.job import Job
from upwell_server.batch.recipe import DEFAULT_SAMPLING, Recipe, checked_sampling
from upwell_server.batch.source import Format
from upwell_server.batch.submitter import Submitter
from upwell_server.batch.tables import Quotes
from upwell_server.chat.settings import REDIS_VARIABLE
from upwell_server.cli import answering
from upwell_server.cli.engine_flags import with_engine_flags


def _input(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Input")


def _request(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Requests")


@with_engine_flags
def command(
    engine: dict[str, Any],
    input: Annotated[Path, typer.Argument(help="JSONL, JSON, CSV, TSV, or text with a prompt on each line.")],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The JSONL, .csv or .tsv file to write, or to resume.")
    ],
    url: answering.Url = None,
    model: Annotated[
        str | None,
        typer.Option(help="Load this model here. With --url or --redis, the name of one that they have."),
    ] = None,
    redis: Annotated[
        str | None,
        typer.Option(help=f"Leave the rows to workers on the Redis at this URL; `env` is ${REDIS_VARIABLE}."),
    ] = None,
    ttl: Annotated[
        int, typer.Option(min=1, max=2**31 - 1, help="Seconds that Redis keeps a row that is not collected.")
    ] = DEFAULT_TTL,
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for a server or Redis that is away.")
    ] = answering.DEFAULT_WAIT,
    column: Annotated[str | None, _input("The field that holds the prompt. Default: prompt.")] = None,
    format: Annotated[Format | None, _input("csv covers TSV too. Default: by the file's suffix.")] = None,
    encoding: Annotated[str | None, _input("Such as cp1252. Default: UTF-8, UTF-16 or UTF-32.")] = None,
    quotes: Annotated[Quotes | None, _input("Whether quotes enclose a table's cells, or are text.")] = None,
    data: Annotated[
        list[str] | None, _input("A field that is only named like a setting. Repeatable.")
    ] = None,
    images: Annotated[str | None, _input("The field with a row's image paths. Default: images.")] = None,
    template: Annotated[str | None, _request("The prompt, with {name} for each field to fill in.")] = None,
    system: Annotated[str | None, _request("A system message. Implies --chat.")] = None,
    chat: Annotated[bool, _request("Send each prompt as a user's message.", "--chat")] = False,
    max_tokens: Annotated[int | None, _request("Most tokens to generate for a row. Default: 256.")] = None,
    temperature: Annotated[float | None, _request("Default: 0, which is greedy.")] = None,
    lora_name: Annotated[str | None, _request("The adapter for rows that name none.")] = None,
    json_schema: Annotated[Path | None, _request("A file with the schema that answers must follow.")] = None,
    sampling_parameters: Annotated[str | None, _request("Any others, as a JSON object.")] = None,
) -> None:
    """Run a file of prompts through a model. The same command resumes a job that was stopped."""
    with answering.reporting():
        sampling = json_object("--sampling-parameters", sampling_parameters or "{}")
        flags = {"max_tokens": max_tokens, "temperature": temperature, "lora_name": lora_name}
        sampling |= {name: value for name, value in flags.items() if value is not None}
        if json_schema:
            sampling["structured_outputs"] = {"json": json_object(str(json_schema), json_schema.read_bytes())}
        checked_sampling(DEFAULT_SAMPLING | sampling)
        recipe = Recipe(column, template, system, chat, sampling, data or (), images)
        job = Job(input, output, recipe, format, encoding, quotes)
        answerer: Backend | Submitter
        if redis is None:
            answerer = answering.open_backend(url, engine, wait)
        elif url is not None or engine.keys() - {"model"}:
            raise BatchError("with --redis the workers run the model, so give --url and engine flags to them")
        else:
            answerer = Submitter(answering.open_store(redis), ttl, wait, engine.get("model"))
        try:
            typer.echo(asyncio.run(job.run(answerer)), err=True)
        except KeyboardInterrupt:
            typer.echo("Stopped. The same command resumes the job.", err=True)
            raise typer.Exit(130) from None
