"""What `upwell batch` and `upwell worker` share."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from upwell_client import UpwellError
from upwell_client.protocol import DEFAULT_URL
from upwell_client.task_store import TaskStore
from upwell_engine.errors import EngineError
from upwell_engine.settings import EngineSettings
from upwell_server.batch.backend import Backend
from upwell_server.batch.errors import BatchError
from upwell_server.batch.local import Local
from upwell_server.batch.served import Served
from upwell_server.chat.settings import REDIS_VARIABLE, redis_url
from upwell_server.cli import require_extra
from upwell_server.cli.engine_flags import flag_of

Url = Annotated[
    str | None, typer.Option(help=f"Triton, as http://host:8000 or grpc://host:8001. Default: {DEFAULT_URL}.")
]
Model = Annotated[
    str | None, typer.Option(help="Load this model here. With --url, the name of one that the server has.")
]
FROM_ENVIRONMENT = "env"
DEFAULT_WAIT = 300.0


def open_backend(url: str | None, engine: dict[str, Any], wait: float) -> Backend:
    if url is not None or "model" not in engine:
        if flag := next((flag_of(name) for name in engine if name != "model"), None):
            raise BatchError(f"{flag} needs --model, and no --url: a server has its own settings")
        return Served(DEFAULT_URL if url is None else url, wait, engine.get("model"))
    require_extra("engine", "--model")
    return Local(EngineSettings.from_dict(engine))


def open_store(redis: str) -> TaskStore:
    if redis == FROM_ENVIRONMENT:
        if not os.environ.get(REDIS_VARIABLE):
            raise BatchError(f"give --redis a URL, or set ${REDIS_VARIABLE}")
        return TaskStore(redis_url(f"${REDIS_VARIABLE}", os.environ[REDIS_VARIABLE]))
    return TaskStore(redis_url("--redis", redis))


class _CurrentStandardError(logging.Handler):
    """The progress bar replaces sys.stderr while it shows, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def reporting() -> Iterator[None]:
    log = logging.getLogger("upwell_server.batch")
    log.setLevel(logging.INFO)
    log.addHandler(_CurrentStandardError())
    try:
        yield
    except (BatchError, EngineError, UpwellError, OSError) as error:
        sys.exit(f"upwell: {error}")
