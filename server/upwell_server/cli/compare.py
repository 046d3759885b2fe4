"""`upwell compare`."""

import argparse
import dataclasses
import os
import re
import shlex
import statistics
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from upwell_client import UpwellError
from upwell_engine.errors import EngineError, InvalidArgument
from upwell_engine.settings import EngineSettings
from upwell_export.compare.measurement import measure_offline, open_variant
from upwell_export.compare.recommendation import recommend
from upwell_export.compare.report import require_writable, write_report
from upwell_export.compare.results import Limits, Served
from upwell_export.compare.table import plain_text
from upwell_export.compression.evaluation import SHORTEST_CHUNK
from upwell_export.compression.output import termination_unwinds
from upwell_export.compression.progress import progress
from upwell_export.errors import ExportError
from upwell_server.bench.servers import upwell_serve
from upwell_server.bench.workloads import WARM_UP, WORKLOADS, BenchError, Workload, select
from upwell_server.cli import require_extra
from upwell_server.cli.compressing import Text
from upwell_server.cli.engine_flags import flag_of

DEFAULT_MAX_KL = 0.05
DEFAULT_WORKLOADS = ["single", "eight"]


class Variant(NamedTuple):
    name: str
    flags: list[str]
    settings: EngineSettings


@termination_unwinds()  # So that a server is stopped.
def command(
    variants: Annotated[
        list[str],
        Argument(
            help="Hub names, folders or GGUF files. The first is the reference. To give one engine flags "
            "of upwell serve, quote them together: 'MODEL --kv-cache-dtype float32'."
        ),
    ],
    quantization: Annotated[
        list[str] | None,
        Option(help="Add the first model, quantised while loading: int8 or int4. May be repeated."),
    ] = None,
    text: Text = None,
    chunks: Annotated[int, Option(min=1, help="The most chunks of text to score.")] = 20,
    chunk_length: Annotated[int, Option(min=SHORTEST_CHUNK, help="Tokens in a chunk.")] = 512,
    max_kl: Annotated[
        float | None,
        Option(help=f"Recommend nothing with a larger KL divergence. Without any limit: {DEFAULT_MAX_KL}."),
    ] = None,
    max_perplexity_increase: Annotated[
        float | None,
        Option(metavar="PERCENT", help="Recommend nothing whose perplexity rises by more."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        Option(
            help=f"Measure speed on these of: {', '.join(WORKLOADS)}. May be repeated; the first decides "
            f"the recommendation. Default: {', '.join(DEFAULT_WORKLOADS)}."
        ),
    ] = None,
    runs: Annotated[int, Option(min=1, help="Runs of each workload. The median counts.")] = 3,
    no_speed: Annotated[
        bool, Option("--no-speed", help="Start no servers, and so leave out speed and memory.")
    ] = False,
    output: Annotated[Path, Option("--output", "-o", help="The HTML report.")] = Path("comparison.html"),
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Compare variants of a model on size, quality and speed, and recommend one for this machine."""
    if not no_speed:
        require_extra("server", "upwell compare, without --no-speed,")
    try:
        if no_speed and workload:
            raise InvalidArgument("--no-speed measures no workload, so it cannot take --workload")
        workloads = [] if no_speed else select(workload or DEFAULT_WORKLOADS)
        limits = _limits(max_kl, max_perplexity_increase)
        chosen = read_variants(variants, quantization or [])
        require_writable(output)
        opened = {each.name: (each.settings, open_variant(each.settings)) for each in chosen}
        for name, (settings, source) in opened.items():
            _require_room(name, settings.max_model_len or source.model.context, workloads)

        comparison = measure_offline(opened, text, chunks, chunk_length)
        comparison.workloads = {each.name: _describe(each) for each in workloads}
        for variant, result in zip(chosen, comparison.results, strict=True) if workloads else ():
            try:
                result.served = _serve(variant, opened[variant.name][1].model.vocab_size, workloads, runs)
            except (BenchError, UpwellError, OSError) as error:
                result.serving_failure = str(error)

        recommendation = recommend(comparison, limits)
        print(
            comparison.to_json(limits, recommendation.result)
            if as_json
            else plain_text(comparison, recommendation)
        )
        write_report(output, comparison, limits, recommendation)
    except (BenchError, EngineError, ExportError, OSError) as error:
        sys.exit(f"upwell compare: {error}")
    print(f"The report is in {output}", file=sys.stderr)
    if failed := [result.name for result in comparison.results if result.serving_failure]:
        sys.exit(f"upwell compare: could not serve {', '.join(failed)}")


def _limits(kl: float | None, perplexity_increase: float | None) -> Limits:
    for flag, limit in (("--max-kl", kl), ("--max-perplexity-increase", perplexity_increase)):
        if limit is not None and not limit >= 0:  # NaN fails this too.
            raise InvalidArgument(f"{flag} must be 0 or more, not {limit:g}")
    return Limits(DEFAULT_MAX_KL if kl is None and perplexity_increase is None else kl, perplexity_increase)


def read_variants(words: list[str], quantizations: list[str]) -> list[Variant]:
    variants = [_variant(*_model_and_flags(each)) for each in words]
    first = variants[0]
    variants += [_variant(first.settings.model, [*first.flags, "--quantization", q]) for q in quantizations]
    for index, variant in enumerate(variants):
        if variant.settings in [earlier.settings for earlier in variants[:index]]:
            raise InvalidArgument(f"{variant.name} is given twice")
    return variants


def _model_and_flags(words: str) -> tuple[str, list[str]]:
    """The model is all that stands before the first flag, so a path with spaces needs no second quoting."""
    first_flag = re.search(r"\s+--", words)
    if not first_flag or os.path.exists(words):
        return words, []
    try:
        return words[: first_flag.start()], shlex.split(words[first_flag.start() :])
    except ValueError as error:
        raise InvalidArgument(f"{words}: {error}") from None


def _variant(model: str, flags: list[str]) -> Variant:
    name = f"{model} {shlex.join(flags)}" if flags else model
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for field in dataclasses.fields(EngineSettings):
        if field.name != "model":
            parser.add_argument(flag_of(field.name), action="store_true" if field.type is bool else "store")
    try:
        given, unknown = parser.parse_known_args(flags)
        if unknown:
            raise InvalidArgument(f"{unknown[0]} is not an engine flag of upwell serve")
        return Variant(name, flags, EngineSettings(model=model, **vars(given)))
    except (argparse.ArgumentError, InvalidArgument) as error:
        raise InvalidArgument(f"{name}: {error}") from None


def _require_room(name: str, context: int, workloads: list[Workload]) -> None:
    for each in workloads:
        if (needed := each.shared_tokens + each.own_tokens + each.new_tokens) > context:
            raise InvalidArgument(
                f"the workload {each.name} needs a context of {needed} tokens, and {name} has {context}; "
                "see --workload and --no-speed"
            )


def _describe(workload: Workload) -> str:
    clients = f"{workload.clients} client{'s' * (workload.clients > 1)}"
    return (
        f"{clients}, {workload.shared_tokens + workload.own_tokens} tokens in and {workload.new_tokens} out"
    )


def _serve(variant: Variant, vocab_size: int, workloads: list[Workload], runs: int) -> Served:
    speeds: dict[str, list[float]] = {each.name: [] for each in workloads}
    with (
        progress(None, f"Serving {variant.name}", total=runs * len(workloads), unit="run") as bar,
        upwell_serve(variant.settings.model, variant.flags) as server,
    ):
        server.measure(WARM_UP.job(0, vocab_size))
        # Before the prefix cache has filled with prompts, which would hide the difference in weights.
        memory = server.memory()
        for seed in range(runs):
            for each in workloads:
                speeds[each.name].append(server.measure(each.job(seed, vocab_size)).tokens_per_second)
                bar.update()
    return Served(memory, {name: statistics.median(each) for name, each in speeds.items()})
