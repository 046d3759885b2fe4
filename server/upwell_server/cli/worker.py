"""`upwell worker`."""

import asyncio
import signal
from typing import Annotated, Any

import typer

from upwell_server.batch.backend import race
from upwell_server.batch.worker import Worker
from upwell_server.chat.settings import REDIS_VARIABLE
from upwell_server.cli import answering
from upwell_server.cli.engine_flags import with_engine_flags


@with_engine_flags
def command(
    engine: dict[str, Any],
    *,
    redis: Annotated[
        str, typer.Option(help=f"The URL of Redis. Default: ${REDIS_VARIABLE}.", show_default=False)
    ] = answering.FROM_ENVIRONMENT,
    url: answering.Url = None,
    model: answering.Model = None,
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for a server that is away, before exiting.")
    ] = answering.DEFAULT_WAIT,
    reclaim_after: Annotated[
        float,
        typer.Option(
            min=1,
            max=3600,
            help="Seconds of silence after which a worker's rows are taken. The same for all.",
        ),
    ] = 30.0,
) -> None:
    """Work on batch jobs and tasks from Redis."""

    async def work_until_stopped() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        worker = Worker(answering.open_store(redis), answering.open_backend(url, engine, wait), reclaim_after)
        await race(worker.run(), stop.wait())

    with answering.reporting():
        asyncio.run(work_until_stopped())
