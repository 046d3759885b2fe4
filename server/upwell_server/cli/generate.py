"""`upwell generate`."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

import typer

from upwell_client import Client, InvalidArgument, Unreachable, UpwellError
from upwell_client.protocol import DEFAULT_URL

Url = Annotated[str, typer.Option(help="Triton, as http://host:8000 or grpc://host:8001.")]

Model = Annotated[
    str | None, typer.Option(help="The name of one of the server's LLMs or adapters. Default: its first LLM.")
]
LoraName = Annotated[str | None, typer.Option(help="An adapter of that LLM.")]
ImageFiles = Annotated[
    list[str] | None, typer.Option("--image", metavar="PATH", help="An image to show the model. Repeatable.")
]
CONNECT_SECONDS = 10


def chosen_llm(url: str, model: str | None, lora_name: str | None) -> tuple[dict[str, str], str | None]:
    """The client's options that pick the Triton model, and the adapter's name."""
    if model is None:
        return {}, lora_name
    # Slow to import, and seldom needed.
    from upwell_server.llm_names import Llm, find_llm
    from upwell_server.model_client import ModelClient

    async def find() -> Llm:
        async with ModelClient(url) as client:
            return await find_llm(client, model, CONNECT_SECONDS)

    llm = asyncio.run(find())
    if llm.adapter and lora_name not in (None, llm.adapter):
        raise InvalidArgument(f"--lora-name cannot go with --model {model}, which is an adapter itself")
    return {"model": llm.model} if llm.model else {}, llm.adapter or lora_name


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
    model: Model = None,
    lora_name: LoraName = None,
    images: ImageFiles = None,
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
    own = ("prompt", "url", "model", "lora_name")
    sampling = {name: value for name, value in context.params.items() if name not in own}
    prompt = _read_standard_input() if prompt == "-" else prompt
    encoding, started = sys.stdout.encoding, False
    with connected(url) as client:
        llm, adapter = chosen_llm(url, model, lora_name)
        sampling |= llm | ({"lora_name": adapter} if adapter else {})
        try:
            with closing(client.stream(prompt, **sampling)) as chunks:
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
