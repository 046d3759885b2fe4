"""The failures that `make perf` must notice. Its passing runs are a step of CI."""

import json
import sys

import pytest

from benchmarks import perf, perf_install


@pytest.fixture
def analyzer():
    if not perf_install.command_path().exists():
        pytest.skip("`make perf` installs perf_analyzer")
    return perf_install.command_path()


@pytest.mark.parametrize(
    ("model", "fault", "message"),
    [
        ("llm", {"sampling_parameters": ['{"temperature": -1}']}, "temperature must be"),
        ("ensemble", {"max_tokens": [-3]}, "max_tokens must be"),
    ],
)
def test_one_refused_request_fails_its_run_and_no_other(
    analyzer, tiny_server, tmp_path, monkeypatch, capsys, model, fault, message
):
    (shipped,) = (target for target in perf.TARGETS if target.model == model)
    content = json.loads(shipped.inputs.read_text())
    content["data"][-1] |= fault
    faulty = tmp_path / "faulty.json"
    faulty.write_text(json.dumps(content))
    monkeypatch.setattr(perf, "TARGETS", [shipped._replace(inputs=faulty), shipped])

    assert perf.run_all(analyzer, tiny_server, [2], requests_per_client=4) == 1
    printed = capsys.readouterr().out
    assert message in printed
    name, clients, rate, *_ = printed.splitlines()[-1].split()
    assert (name, clients) == (model, "2") and float(rate) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="perf_analyzer is for Linux")
def test_an_old_system_without_conda_is_told_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("MAMBA_EXE", raising=False)
    monkeypatch.delenv("CONDA_EXE", raising=False)
    monkeypatch.setattr(perf_install, "_download", lambda target: target / "does-not-start")
    with pytest.raises(perf_install.InstallError, match="Install one of micromamba, mamba, conda"):
        perf_install.install()
    assert not perf_install.command_path().exists()
