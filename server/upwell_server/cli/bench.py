"""`upwell bench`."""

import asyncio
import dataclasses
import json
import secrets
import sys
from typing import Annotated, Any

import typer

from upwell_client import UpwellError
from upwell_client.protocol import DEFAULT_URL
from upwell_server.bench.measurement import Measurement, measure
from upwell_server.bench.targets import connect
from upwell_server.bench.workloads import WARM_UP, WORKLOADS, BenchError, select

ROW = "{:<8}  {:>8}  {:>26}  {:>26}"


def command(
    url: Annotated[
        str, typer.Option(help="Upwell at http://host:8000 or grpc://host:8001, or an OpenAI-style .../v1.")
    ] = DEFAULT_URL,
    workload: Annotated[
        list[str] | None, typer.Option(help=f"Run only these of: {', '.join(WORKLOADS)}. May be repeated.")
    ] = None,
    shared_first: Annotated[
        bool,
        typer.Option("--shared-first", help="Send the shared part ahead of the rest, with its time counted."),
    ] = False,
    seed: Annotated[
        int | None, typer.Option(help="Seed of the prompts. Default: a new one, so that caches are cold.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The model on an OpenAI-style server. Default: the first that it lists."),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="UPWELL_API_KEY", help="The key of an OpenAI-style server.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds that one request may take.")] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Measure a server on five standard workloads."""
    seed = secrets.randbits(32) if seed is None else seed

    async def run() -> None:
        chosen = select(workload)
        async with connect(url, model, api_key, timeout) as target:
            await measure(WARM_UP.job(seed, target.vocab_size), target.send)
            if not as_json:
                print(f"{target.model} at {url}, seed {seed}")
                print(
                    ROW.format(
                        "workload", "tokens/s", "first token ms p50/p95/p99", "per token ms p50/p95/p99"
                    )
                )
            results: dict[str, Any] = {}
            for each in chosen:
                measurement = await measure(each.job(seed, target.vocab_size, shared_first), target.send)
                results[each.name] = dataclasses.asdict(measurement)
                if not as_json:
                    print(_row(each.name, measurement), flush=True)
        if as_json:
            setup = {
                "version": 1,
                "url": url,
                "model": target.model,
                "seed": seed,
                "shared_first": shared_first,
            }
            print(json.dumps(setup | {"workloads": results}, indent=2))

    try:
        asyncio.run(run())
    except (BenchError, UpwellError) as error:
        sys.exit(f"upwell: {error}")


def _row(name: str, measurement: Measurement) -> str:
    first = " / ".join(f"{ms:.0f}" for ms in (measurement.first_token_ms or {}).values())
    each = " / ".join(f"{ms:.1f}" for ms in (measurement.per_token_ms or {}).values())
    return ROW.format(name, f"{measurement.tokens_per_second:.1f}", first, each)
