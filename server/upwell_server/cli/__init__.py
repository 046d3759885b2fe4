"""The `upwell` command. A subcommand's module is imported only when it runs, so a bare install works."""

import importlib
import importlib.metadata
import importlib.util
import shlex
import sys
from typing import Any, NamedTuple

import typer


class Command(NamedTuple):
    summary: str
    extra: str | None = None


# Each has a module of its name in this package, with a function `command`.
# One whose needs depend on its flags names no extra here, and calls `require_extra` itself.
COMMANDS = {
    "serve": Command("Serve models on Triton Server."),
    "generate": Command("Stream a completion from a running server."),
    "chat": Command("Chat with a running server."),
    "bench": Command("Measure a server on five standard workloads."),
    "export": Command("Export a model to ONNX or TorchScript, as a Triton model.", "export"),
    "quantize": Command("Quantise a model to 4 or 8 bits, in a standard format.", "export"),
    "prune": Command("Zero or remove a model's least useful weights.", "export"),
    "distill": Command("Train a student model to follow a teacher.", "export"),
    "compare": Command("Compare variants of a model on size, quality and speed.", "export"),
    "gateway": Command("Serve OpenAI, TGI and Ollama clients in front of Triton servers.", "server"),
    "canary": Command("Move a gateway's traffic to a new variant in judged steps."),
    "batch": Command("Run a file of prompts through a model."),
    "worker": Command("Work on batch jobs and tasks from Redis."),
}
MODULES_OF_EXTRA = {
    "engine": ("torch", "transformers", "psutil", "redis"),
    "server": ("torch", "transformers", "psutil", "fastapi", "uvicorn", "cachetools"),
    "export": ("torch", "transformers", "onnx", "onnxruntime"),
}


def require_extra(extra: str, needed_by: str) -> None:
    if not all(importlib.util.find_spec(module) for module in MODULES_OF_EXTRA[extra]):
        # This interpreter has Upwell already, so pip adds the extra's packages and nothing else.
        install = shlex.join([sys.executable, "-m", "pip", "install", f"upwell[{extra}]"])
        sys.exit(f"{needed_by} needs the [{extra}] extra. Add it with: {install}")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(importlib.metadata.version("upwell"))
        raise typer.Exit


def main() -> None:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def upwell(
        version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
    ) -> None:
        """Serve language models on NVIDIA's Triton Inference Server."""

    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    for name, (summary, extra) in COMMANDS.items():
        if name != chosen:
            app.command(name, help=summary)(lambda: None)
            continue
        if extra:
            require_extra(extra, f"upwell {name}")
        app.command(name)(importlib.import_module(f"{__name__}.{name}").command)
    group: Any = typer.main.get_command(app)
    for command in [group, *group.commands.values()]:
        for parameter in command.get_params(typer.Context(command)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # Or typer shows `<bool>`, as if a switch took a value.
    group(prog_name="upwell")
