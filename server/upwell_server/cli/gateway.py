"""`upwell gateway`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from upwell_client import UpwellError
from upwell_engine.errors import EngineError
from upwell_server.chat.settings import REDIS_VARIABLE, redis_url
from upwell_server.cli.engine_flags import with_flags
from upwell_server.gateway.settings import DEFAULT_PORT, GatewaySettings

DEFAULT_URL = "grpc://127.0.0.1:8001"


@with_flags(GatewaySettings, "gateway", "Gateway")
def command(
    gateway: dict[str, Any],
    url: Annotated[
        list[str] | None,
        typer.Option(help=f"A Triton server. May be repeated. Default: {DEFAULT_URL}.", show_default=False),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(help="A TOML file of variants and routes, in place of --url.", metavar="FILE"),
    ] = None,
    state_file: Annotated[
        Path | None,
        typer.Option(
            help="Where canaries are recorded without Redis. Default: beside --config.", metavar="FILE"
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on.", min=1, max=65535)] = DEFAULT_PORT,
) -> None:
    """Serve OpenAI, TGI and Ollama clients in front of Triton servers."""
    from upwell_server.gateway.config import FleetConfig
    from upwell_server.gateway.http.server import run

    if url and config:
        sys.exit("upwell: --url cannot go with --config, which lists the servers")
    if state_file and not config:
        sys.exit("upwell: --state-file needs --config")
    try:
        if "redis" not in gateway and (redis := os.environ.get(REDIS_VARIABLE)):
            gateway["redis"] = redis_url(f"${REDIS_VARIABLE}", redis)
        fleet = FleetConfig.read(config, state_file) if config else FleetConfig.of_urls(url or [DEFAULT_URL])
        run(fleet, host, port, GatewaySettings.from_dict(gateway))
    except (EngineError, UpwellError, OSError) as error:
        sys.exit(f"upwell: {error}")
