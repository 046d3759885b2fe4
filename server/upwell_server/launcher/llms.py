"""The LLMs of one run: downloads them, and shares the memory and the adapters out among them."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from upwell_server.launcher.repository import LlmSettings
from upwell_server.launcher.supervisor import Supervisor

DOWNLOAD_SCRIPT = "upwell_server.launcher.download"
DOWNLOADED_SETTINGS = ("model", "revision", "speculative", "lora_modules")
OVERHEAD_BYTES = 2 * 2**30
"""Counted on top of each one's weights, so that a small LLM beside a large one has room for its steps."""


def prepare(supervisor: Supervisor, llms: Sequence[LlmSettings]) -> list[LlmSettings]:
    """The first has all the adapters. Downloading ahead of Triton shows the progress bar."""
    wanted = [{name: getattr(llm.engine, name) for name in DOWNLOADED_SETTINGS} for llm in llms]
    command = [sys.executable, "-P", "-m", DOWNLOAD_SCRIPT, json.dumps(wanted)]
    sizes, bases = json.loads(supervisor.run_step("the download", command))
    return share_out(llms, sizes, bases) if len(llms) > 1 else list(llms)


def share_out(
    llms: Sequence[LlmSettings], sizes: Sequence[int], bases: Mapping[str, str]
) -> list[LlmSettings]:
    """An adapter goes to the LLM that it names as its base, or else to the first."""
    models = [os.path.realpath(os.path.expanduser(llm.engine.model)) for llm in llms]
    adapters: list[dict[str, str]] = [{} for _ in llms]
    for name, path in (llms[0].engine.lora_modules or {}).items():
        base = os.path.realpath(bases[name])
        adapters[models.index(base) if base in models else 0][name] = path
    total = sum(sizes) + len(sizes) * OVERHEAD_BYTES
    shared = []
    for llm, size, own in zip(llms, sizes, adapters, strict=True):
        share = llm.engine.memory_share * (size + OVERHEAD_BYTES) / total
        shared.append(replace(llm, engine=replace(llm.engine, memory_share=share, lora_modules=own or None)))
    return shared
