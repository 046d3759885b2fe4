import dataclasses
import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from upwell_engine.errors import LoadError
from upwell_engine.settings import DEFAULT_MODEL, EngineSettings
from upwell_server.cli import serve
from upwell_server.cli.engine_flags import with_engine_flags
from upwell_server.launcher.repository import (
    SETTINGS_FILE,
    LlmSettings,
    write_repository,
)
from upwell_server.triton.packaged import packaged_repository

MANUAL = Path(__file__).parents[3] / "docs/reference/configuration.md"


def app_of(command):
    app = typer.Typer(add_completion=False)
    app.command()(command)
    return app


def flags_of(command):
    options = typer.main.get_command(app_of(command)).params
    return {name for option in options for name in option.opts if name.startswith("--")}


def repository_with(folder, content):
    (folder / SETTINGS_FILE).parent.mkdir(parents=True)
    (folder / SETTINGS_FILE).write_bytes(content)
    return folder


def test_a_command_gets_only_the_flags_that_were_given_cast_to_their_types():
    calls = []

    @with_engine_flags
    def command(engine: dict, rows: int = 1):
        calls.append((engine, rows))

    arguments = "--rows 3 --model m --block-size 32 --gpu-memory-utilization 0.5 --enforce-eager"
    assert CliRunner().invoke(app_of(command), arguments).exit_code == 0
    assert CliRunner().invoke(app_of(command), "").exit_code == 0
    given = {"model": "m", "block_size": 32, "gpu_memory_utilization": 0.5, "enforce_eager": True}
    assert calls == [(given, 3), ({}, 1)]
    every_setting = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(EngineSettings)}
    assert flags_of(command) == every_setting | {"--rows"}


def test_the_manual_lists_exactly_the_flags_of_serve():
    assert set(re.findall(r"^\| `(--[a-z-]+)", MANUAL.read_text(), re.MULTILINE)) == flags_of(serve.command)


def test_the_shipped_settings_name_the_default_model():
    assert LlmSettings.read(packaged_repository(), {}, {}).engine.model == DEFAULT_MODEL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_model_json_even_with_a_default_value(tmp_path, encoding):
    stored = '{"model": "modèle", "block_size": 64, "max_num_seqs": "2"}'.encode(encoding)
    settings = LlmSettings.read(repository_with(tmp_path / "shipped", stored), {"block_size": 16}, {})
    assert settings.engine == EngineSettings(model="modèle", block_size=16, max_num_seqs=2)
    assert LlmSettings.read(write_repository(tmp_path / "run", settings), {}, {}) == settings


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"model": }', "line 1 column 11"),
        (b"[]", "must be a JSON object"),
        (b'{"max_num_seq": 4}', "did you mean max_num_seqs"),
        (b'{"block_size": 17}', "block_size must be one of"),
    ],
)
def test_a_bad_model_json_is_named_with_its_fault(tmp_path, content, cause):
    with pytest.raises(LoadError, match=f"model.json: .*{cause}"):
        LlmSettings.read(repository_with(tmp_path, content), {}, {})
