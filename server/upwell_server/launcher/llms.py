"""The LLMs of one run: downloads them, and shares the memory and the adapters out among them."""

import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from upwell_engine.checkpoints.adapter_files import short_name
from upwell_engine.settings import EngineSettings
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.repository import LlmSettings
from upwell_server.launcher.supervisor import Supervisor

DOWNLOAD_SCRIPT = "upwell_server.launcher.download"
DOWNLOADED_SETTINGS = ("model", "revision", "speculative", "lora_modules")
OVERHEAD_BYTES = 2 * 2**30
"""Counted on top of each one's weights, so that a small LLM beside a large one has room for its steps."""


def prepare(
    supervisor: Supervisor, llms: Sequence[LlmSettings], copies: Mapping[str, EngineSettings]
) -> tuple[list[LlmSettings], dict[str, float]]:
    """Also gives the share of each of `copies`, which are in the user's repositories.

    The first LLM has all the adapters. Downloading ahead of Triton shows the progress bar.
    """
    if not llms and len(copies) < 2:
        return [], {}
    engines = [*(llm.engine for llm in llms), *copies.values()]
    wanted = [{name: getattr(engine, name) for name in DOWNLOADED_SETTINGS} for engine in engines]
    command = [sys.executable, "-P", "-m", DOWNLOAD_SCRIPT, json.dumps(wanted)]
    sizes, bases = json.loads(supervisor.run_step("the download", command))
    shares = memory_shares(engines, sizes)
    shared = [
        replace(llm, engine=replace(llm.engine, memory_share=share, lora_modules=own or None))
        for llm, share, own in zip(llms, shares, adapters_of(llms, bases), strict=False)
    ]
    return shared, dict(zip(copies, shares[len(llms) :], strict=True))


def memory_shares(engines: Sequence[EngineSettings], sizes: Sequence[int]) -> list[float]:
    """Those on another GPU than the first divide that one."""
    places = [each.device if each.device not in ("auto", "cpu", "cuda") else "cuda:0" for each in engines]
    totals: Counter[str] = Counter()
    for place, size in zip(places, sizes, strict=True):
        totals[place] += size + OVERHEAD_BYTES
    return [
        engine.memory_share * ((size + OVERHEAD_BYTES) / totals[place])
        for engine, place, size in zip(engines, places, sizes, strict=True)
    ]


def adapters_of(llms: Sequence[LlmSettings], bases: Mapping[str, str]) -> list[dict[str, str]]:
    """Another LLM of the same shape would take an adapter without complaint, so its base is never guessed."""
    adapters: list[dict[str, str]] = [{} for _ in llms]
    for name, path in ((llms and llms[0].engine.lora_modules) or {}).items():
        if len(owners := _called(llms, bases[name]) if len(llms) > 1 else [0]) != 1:
            raise LaunchError(
                f"the adapter {name} names {bases[name]} as its base, which fits {len(owners) or 'none'} of "
                "the LLMs. Give its LLM that name, as NAME=MODEL, or start with --enable-lora and add the "
                "adapter to that LLM's file"
            )
        adapters[owners[0]][name] = path
    return adapters


def _called(llms: Sequence[LlmSettings], base: str) -> list[int]:
    """By the closest kind of match that there is."""

    def real(model: str) -> str:
        return os.path.realpath(os.path.expanduser(model))

    by_name = [index for index, llm in enumerate(llms) if llm.name == base]
    by_path, by_end = (
        [index for index, llm in enumerate(llms) if spell(base) in map(spell, (llm.name, llm.engine.model))]
        for spell in (real, short_name)
    )
    return by_name or by_path or by_end
