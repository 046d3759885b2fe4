"""`upwell serve`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from upwell_engine.errors import EngineError
from upwell_engine.settings import DEFAULT_MODEL
from upwell_server.chat.settings import ChatSettings
from upwell_server.cli import require_extra
from upwell_server.cli.engine_flags import SHARED_SETTING, flag_of, with_engine_flags, with_flags
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.settings import DEFAULT_PORT, GatewaySettings
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.listeners import Listeners

DRAIN_SETTING = "drain_timeout"
"""One flag serves both Triton and the gateway."""


def _port(help: str) -> Any:
    return typer.Option(help=help, min=1, max=65535, metavar="PORT", rich_help_panel="Network")


def _triton(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel="Triton")


@with_flags(GatewaySettings, "gateway", "Gateway")
@with_flags(ChatSettings, "chat", "Conversations")
@with_engine_flags
def command(
    engine: dict[str, Any],
    chat: dict[str, Any],
    gateway: dict[str, Any],
    model: Annotated[
        list[str] | None,
        typer.Argument(
            help="LLMs, embedders, rerankers and classifiers. Each is a Hugging Face name, NAME:Q4_K_M, a "
            f"folder or a GGUF file, and NAME=MODEL renames it. Default: {DEFAULT_MODEL}."
        ),
    ] = None,
    multi_lora: Annotated[
        Path | None,
        typer.Option(
            help="A JSON object of adapters' names and paths. Changes to it apply while serving.",
            metavar="FILE",
            show_default=False,
            rich_help_panel="Engine",
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address of the gateway and the metrics.", rich_help_panel="Network")
    ] = "127.0.0.1",
    triton_host: Annotated[
        str | None,
        typer.Option(
            help="The address of Triton's ports, which ask for no key. "
            "Default: loopback if an API key is set, or else --host.",
            metavar="HOST",
            show_default=False,
            rich_help_panel="Network",
        ),
    ] = None,
    http_port: Annotated[int, _port("Triton's HTTP port.")] = 8000,
    grpc_port: Annotated[int, _port("Triton's gRPC port.")] = 8001,
    metrics_port: Annotated[int, _port("The Prometheus metrics port.")] = 8002,
    gateway_port: Annotated[int, _port("The port for OpenAI, TGI and Ollama clients.")] = DEFAULT_PORT,
    no_gateway: Annotated[
        bool, typer.Option("--no-gateway", help="Start Triton alone.", rich_help_panel="Gateway")
    ] = False,
    model_repository: Annotated[
        list[Path] | None,
        _triton(help="Also serve the Triton models in DIR. May be repeated.", metavar="DIR"),
    ] = None,
    no_llm: Annotated[bool, _triton("--no-llm", help="Do not serve the default LLM.")] = False,
    tritonserver: Annotated[
        str | None, _triton(help="Run this tritonserver, not the bundled one.", metavar="PATH")
    ] = None,
    triton_arg: Annotated[
        list[str] | None, _triton(help="Pass FLAG on to tritonserver. May be repeated.", metavar="FLAG")
    ] = None,
    verbose: Annotated[bool, _triton("--verbose", help="Show Triton's own log.")] = False,
) -> None:
    """Serve models on Triton Server."""
    require_extra("engine" if tritonserver else "server", "upwell serve")
    if not no_gateway:
        require_extra("server", "upwell serve, without --no-gateway,")
    # Imported late: the launcher needs the extras, whose absence must be told in one line.
    from upwell_server.cli.served_models import choose_models
    from upwell_server.launcher.launch import Launch

    # Choosing the models asks the hub, before the launcher has taken these over.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit())
    try:
        has_key = bool(Keys(gateway.get("api_key_file")))
        ports = [http_port, grpc_port, metrics_port, gateway_port]
        if no_llm and not model and not model_repository:
            raise LaunchError("--no-llm leaves nothing to serve; add --model-repository DIR")
        llms, exports = choose_models(model or [], engine, chat, multi_lora, no_llm)
        Launch(
            llms=llms,
            exports=exports,
            repositories=model_repository or [],
            listeners=Listeners.choose(host, triton_host, has_key, ports),
            gateway=_gateway_settings(gateway, no_gateway),
            drain_timeout=gateway.get(DRAIN_SETTING, GatewaySettings.drain_timeout),
            tritonserver=tritonserver,
            triton_arguments=triton_arg or [],
            verbose=verbose,
        ).run()
    except (LaunchError, EngineError, OSError) as error:
        sys.exit(f"upwell: {error}")


def _gateway_settings(gateway: dict[str, Any], no_gateway: bool) -> GatewaySettings | None:
    if not no_gateway:
        return GatewaySettings.from_dict(gateway)
    if flags := [flag_of(name) for name in gateway if name not in (SHARED_SETTING, DRAIN_SETTING)]:
        raise LaunchError(f"--no-gateway starts no gateway, so it cannot take {', '.join(flags)}")
    return None
