"""`upwell generate`."""

import sys
from contextlib import closing
from typing import Annotated, Any

import typer

from upwell_client import Client, Unreachable, UpwellError
from upwell_client.protocol import DEFAULT_URL


def _sampling(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Sampling")


def command(
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from standard input.")],
    url: Annotated[str, typer.Option(help="Triton, as http://host:8000 or grpc://host:8001.")] = DEFAULT_URL,
    timeout: Annotated[float | None, typer.Option(help="Give up after this many seconds.")] = None,
    max_tokens: Annotated[int, _sampling("Most tokens to generate.")] = 256,
    min_tokens: Annotated[int | None, _sampling("Fewest tokens to generate.")] = None,
    temperature: Annotated[float | None, _sampling("0 is greedy. Default: 1.")] = None,
    top_k: Annotated[int | None, _sampling("Choose among this many tokens at most.")] = None,
    top_p: Annotated[
        float | None, _sampling("Choose among the likeliest tokens that add up to this.")
    ] = None,
    min_p: Annotated[
        float | None, _sampling("Drop tokens below this share of the best one's chance.")
    ] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages tokens already seen.")] = None,
    presence_penalty: Annotated[
        float | None, _sampling("Taken once off each generated token's logit.")
    ] = None,
    frequency_penalty: Annotated[float | None, _sampling("Taken off a token's logit for each use.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("End before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the end-of-text token.", "--ignore-eos")] = False,
) -> None:
    """Stream a completion from a running server."""
    flags = {
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop": stop,
        "ignore_eos": ignore_eos,
    }
    sampling: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    try:
        _print_stream(url, _read_standard_input() if prompt == "-" else prompt, timeout, sampling)
    except Unreachable as error:
        sys.exit(f"upwell: {error}. Is `upwell serve` running there?")
    except UpwellError as error:
        sys.exit(f"upwell: {error}")


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"upwell: standard input is not UTF-8 at byte {error.start}")


def _print_stream(url: str, prompt: str, timeout: float | None, sampling: dict[str, Any]) -> None:
    encoding = sys.stdout.encoding
    with Client(url, timeout=timeout) as client, closing(client.stream(prompt, **sampling)) as chunks:
        started = False
        try:
            for chunk in chunks:
                print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
                started = True
        finally:
            if started:
                print()
