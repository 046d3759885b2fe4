"""Sorts the models that `upwell serve` was given into LLMs and those to export."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from upwell_export.errors import ExportError
from upwell_export.kinds import detect_task
from upwell_server.cli import require_extra
from upwell_server.cli.engine_flags import SHARED_SETTING, flag_of
from upwell_server.engine_process.adapters import read_adapters
from upwell_server.launcher.errors import LaunchError
from upwell_server.launcher.exports import Export
from upwell_server.launcher.names import Given, triton_names
from upwell_server.launcher.repository import LlmSettings, models_in
from upwell_server.triton.packaged import packaged_repository

FOR_ONE_CHECKPOINT = ("revision", "served_model_name", "chat_template")


def choose_models(
    arguments: Sequence[str],
    engine: dict[str, Any],
    chat: dict[str, Any],
    multi_lora: Path | None,
    no_llm: bool,
) -> tuple[list[LlmSettings], list[Export]]:
    given = list(map(Given.parse, arguments))
    to_export = [each for each in given if _needs_export(each.source)]
    to_load = [each for each in given if each not in to_export]
    named = [*to_export, *(to_load if len(to_load) > 1 else [])]
    taken = models_in(packaged_repository()) if to_load else []
    in_triton = triton_names([each.name for each in named], taken)
    exports = [Export(each.name, each.source, in_triton[each.name]) for each in to_export]
    if exports:
        require_extra("export", f"upwell: {exports[0].source} is not an LLM, and serving it")
    if no_llm or (given and not to_load):
        flags = [flag_of(name) for name in engine | chat if name != SHARED_SETTING]
        if refused := [*(["MODEL"] if to_load else []), *flags, *(["--multi-lora"] if multi_lora else [])]:
            why = "--no-llm starts no engine" if no_llm else "none of the models is an LLM"
            raise LaunchError(f"{why}, so it cannot take {', '.join(refused)}")
        return [], exports
    llms = _llms(to_load, LlmSettings.read(packaged_repository(), engine, chat), in_triton)
    if multi_lora:
        llms[0] = _with_adapters_file(llms[0], multi_lora)
    names = [each.name for each in llms] + [each.name for each in exports]
    names += llms[0].engine.lora_modules or ()
    if twice := [name for name in names if names.count(name) > 1]:
        raise LaunchError(f"two models or adapters are called {twice[0]}")
    return llms, exports


def _needs_export(source: str) -> bool:
    # What cannot be told goes to the engine, which knows more kinds of name, and says what is wrong.
    with suppress(ExportError):
        return detect_task(source) not in (None, "generate")
    return False


def _llms(given: Sequence[Given], common: LlmSettings, in_triton: dict[str, str]) -> list[LlmSettings]:
    flags = [flag_of(name) for name in FOR_ONE_CHECKPOINT if getattr(common.engine, name)]
    flags += ["a draft model"] if common.engine.draft_model else []
    if len(given) > 1 and flags:
        raise LaunchError(
            f"{flags[0]} is for one LLM, and there are {len(given)}. NAME=MODEL names each, "
            "and a copy of the llm folder in a --model-repository has settings of its own"
        )
    llms: list[LlmSettings] = []
    for name, source in given:
        engine = replace(
            common.engine, model=source, lora_modules=None if llms else common.engine.lora_modules
        )
        if len(given) > 1 or name != source:
            engine = replace(engine, served_model_name=engine.served_model_name or name)
        llms.append(replace(common, engine=engine, triton_name=in_triton[name] if len(given) > 1 else "llm"))
    return llms or [common]


def _with_adapters_file(llm: LlmSettings, path: Path) -> LlmSettings:
    if llm.engine.lora_modules:
        raise LaunchError("--lora-modules cannot go with --multi-lora; put those adapters in its file")
    if not path.exists():
        raise LaunchError(f"there is no file {path}; for no adapters yet, write {{}} in it")
    read_adapters(path)
    return replace(llm, adapters_file=path)
