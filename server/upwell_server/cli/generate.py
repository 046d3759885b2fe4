"""`upwell generate`."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

import typer

from upwell_client import Client, Unreachable, UpwellError
from upwell_client.protocol import DEFAULT_URL

Url = Annotated[str, typer.Option(help="Triton, as http://host:8000 or grpc://host:8001.")]


def sampling_flag(help: str, *spellings: str) -> Any:
    return typer.Option(*spellings, help=help, rich_help_panel="Sampling")


@contextmanager
def connected(url: str) -> Iterator[Client]:
    try:
        with Client(url) as client:
            yield client
    except Unreachable as error:
        sys.exit(f"upwell: {error}. Is `upwell serve` running there?")
    except UpwellError as error:
        sys.exit(f"upwell: {error}")


def command(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from standard input.")],
    url: Url = DEFAULT_URL,
    timeout: Annotated[float | None, typer.Option(help="Give up after this many seconds.")] = None,
    max_tokens: Annotated[int, sampling_flag("Most tokens in a reply.")] = 256,
    min_tokens: Annotated[int | None, sampling_flag("Do not end before this many.")] = None,
    temperature: Annotated[float | None, sampling_flag("0 is greedy. Default: the model's.")] = None,
    top_k: Annotated[int | None, sampling_flag("Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, sampling_flag("Keep the likeliest that add up to this.")] = None,
    min_p: Annotated[float | None, sampling_flag("Drop those below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, sampling_flag("Above 1 discourages repeats.")] = None,
    presence_penalty: Annotated[float | None, sampling_flag("Charged once for a token used.")] = None,
    frequency_penalty: Annotated[float | None, sampling_flag("Charged for each use.")] = None,
    seed: Annotated[int | None, sampling_flag("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, sampling_flag("End at this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, sampling_flag("Go on past the end token.", "--ignore-eos")] = False,
) -> None:
    """Stream a completion from a running server."""
    sampling = {name: value for name, value in context.params.items() if name not in ("prompt", "url")}
    prompt = _read_standard_input() if prompt == "-" else prompt
    encoding, started = sys.stdout.encoding, False
    with connected(url) as client, closing(client.stream(prompt, **sampling)) as chunks:
        try:
            for chunk in chunks:
                print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
                started = True
        finally:
            if started:
                print()


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"upwell: standard input is not UTF-8 at byte {error.start}")
