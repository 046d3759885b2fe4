"""`upwell serve`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from upwell_engine.errors import EngineError
from upwell_engine.settings import DEFAULT_MODEL
from upwell_server.chat.settings import ChatSettings
from upwell_server.cli import require_extra
from upwell_server.cli.engine_flags import flag_of, with_engine_flags, with_flags
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.launch import Launch
from upwell_server.launcher.repository import LlmSettings, packaged_repository


def _port(help: str) -> Any:
    return typer.Option(help=help, min=1, max=65535, metavar="PORT", rich_help_panel="Network")


def _triton(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel="Triton")


@with_flags(ChatSettings, "chat", "Conversations")
@with_engine_flags
def command(
    engine: dict[str, Any],
    chat: dict[str, Any],
    model: Annotated[
        str | None,
        typer.Argument(help=f"A Hugging Face name or a checkpoint folder. Default: {DEFAULT_MODEL}."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on.", rich_help_panel="Network")
    ] = "127.0.0.1",
    http_port: Annotated[int, _port("Triton's HTTP port.")] = 8000,
    grpc_port: Annotated[int, _port("Triton's gRPC port.")] = 8001,
    metrics_port: Annotated[int, _port("The Prometheus metrics port.")] = 8002,
    model_repository: Annotated[
        list[Path] | None,
        _triton(help="Also serve the Triton models in DIR. May be repeated.", metavar="DIR"),
    ] = None,
    no_llm: Annotated[bool, _triton("--no-llm", help="Serve only the --model-repository models.")] = False,
    tritonserver: Annotated[
        str | None, _triton(help="Run this tritonserver, not the bundled one.", metavar="PATH")
    ] = None,
    triton_arg: Annotated[
        list[str] | None, _triton(help="Pass FLAG on to tritonserver. May be repeated.", metavar="FLAG")
    ] = None,
    verbose: Annotated[bool, _triton("--verbose", help="Show Triton's own log.")] = False,
) -> None:
    """Serve a model on Triton Server."""
    require_extra("engine" if tritonserver else "server", "upwell serve")
    try:
        Launch(
            settings=_settings(engine, chat, no_llm, bool(model_repository)),
            repositories=model_repository or [],
            host=host,
            http_port=http_port,
            grpc_port=grpc_port,
            metrics_port=metrics_port,
            tritonserver=tritonserver,
            triton_arguments=triton_arg or [],
            verbose=verbose,
        ).run()
    except (LaunchError, EngineError, OSError) as error:
        sys.exit(f"upwell: {error}")


def _settings(
    engine: dict[str, Any], chat: dict[str, Any], no_llm: bool, has_repositories: bool
) -> LlmSettings | None:
    if not no_llm:
        return LlmSettings.read(packaged_repository(), engine, chat)
    if not has_repositories:
        raise LaunchError("--no-llm leaves nothing to serve; add --model-repository DIR")
    if engine or chat:
        given = ", ".join("MODEL" if name == "model" else flag_of(name) for name in engine | chat)
        raise LaunchError(f"--no-llm starts no engine, so it cannot take {given}")
    return None
