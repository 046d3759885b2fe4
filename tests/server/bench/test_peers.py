import json
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from upwell_server.bench.workloads import BenchError

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
SERVER = str(Path(__file__).with_name("completions_server.py"))


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def served(name, *arguments):
    command = json.dumps(shlex.join([sys.executable, SERVER, "{port}", *arguments]))
    return f'[[contender]]\nname = "{name}"\nkind = "openai"\ncommand = {command}\n'


def test_a_run_goes_on_where_it_stopped_and_survives_a_failed_contender(tmp_path):
    contenders, output = tmp_path / "peers.toml", tmp_path / "runs.json"
    contenders.write_text(served("short", "10") + served("honest"))

    def peers(*arguments):
        command = [
            sys.executable,
            BENCHMARKS / "peers.py",
            contenders,
            "--output",
            output,
            "--workload=single",
        ]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=240)
        return done, json.loads(output.read_text())["runs"]

    done, first = peers("--runs=1")
    assert done.returncode == 1
    assert (
        "short failed: sent 128 tokens and asked for 64, but the server read 128 and made 10" in done.stderr
    )
    assert [(run["contender"]["name"], run["output_tokens"]) for run in first] == [("honest", 256)]

    done, second = peers("--runs=2", "--only=honest")
    assert done.returncode == 0, done.stderr
    assert (len(second), second[0]) == (2, first[0])
    assert f"{sum(run['tokens_per_second'] for run in second) / 2:.1f}" in done.stdout
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if SERVER in (process.info["cmdline"] or ())
    ]


def test_the_setting_with_the_best_median_counts():
    from standings import best_settings, table

    def runs(name, kind, setting, workload, *speeds):
        contender = {"name": name, "kind": kind, "setting": setting}
        fixed = {"contender": contender, "workload": workload, "request_ms": {"p50": 1}}
        return [fixed | {"tokens_per_second": speed} for speed in speeds]

    standings = best_settings(
        runs("A", "openai", "erratic", "single", 10, 20, 900)
        + runs("A", "openai", "steady", "single", 39, 40, 41)
        + runs("B", "openvino", "", "single", 25)
        + runs("B", "openvino", "", "busy", 100)
        + runs("Offline", "offline", "", "single", 125)
        + runs("Served", "upwell", "", "single", 100)
        + runs("Served", "upwell", "", "busy", 150)
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table(standings).splitlines()]
    assert ["A", "40.0", ""] in rows
    assert ["A", "single", "steady", "39.0, 40.0, 41.0"] in rows
    assert ["Offline", "0.80x", ""] in rows
    assert ["the best peer", "2.50x", "1.50x"] in rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2\n" + served("a"), "format version 2"),
        (served("a") + served("a"), "twice"),
        (served("a") + "slots = 4", "contender 1: slots"),
        (served("a") + 'workloads = ["huge"]', "no workload 'huge'"),
        (served("a").replace("{port}", "8080"), "must hold {port}"),
        ('[[contender]]\nname = "a"\nkind = "upwell"', "needs a model"),
        ("", "no .*contender"),
    ],
)
def test_a_wrong_contenders_file_is_refused(tmp_path, text, cause):
    from contenders import read_contenders

    (tmp_path / "peers.toml").write_text(text)
    with pytest.raises(BenchError, match=cause):
        read_contenders(tmp_path / "peers.toml")


def test_the_shipped_contenders_file_reads():
    from contenders import read_contenders

    kinds = [contender.kind for contender in read_contenders(BENCHMARKS / "peers.toml")]
    assert kinds == ["upwell", "upwell", "offline", "transformers"]
