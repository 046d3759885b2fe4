import json
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest
import typer

from upwell_engine.settings import EngineSettings
from upwell_server.cli import compare


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(compare.command)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def invoke(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            app(list(map(str, words)))
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(complaint=ending.value.code, stdout=stdout, stderr=stderr)

    yield invoke
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_variants_are_served_and_one_that_fails_loses_no_other(run, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "my model")
    unservable = f"{model} --guard-file missing.txt"
    before = set(psutil.Process().children(recursive=True))

    done = run(
        f"{model} --dtype bfloat16", unservable, "--chunks=2", "--chunk-length=32", "--runs=1", "--json"
    )

    found = json.loads(done.stdout)
    served, failed = found["results"]
    assert f"could not serve {unservable}" in done.complaint
    assert (found["version"], found["scored_tokens"], found["recommended"]) == (1, 30, served["name"])
    assert list(served["served"]["tokens_per_second"]) == ["single", "eight"]
    # The launcher alone is far smaller: this takes Triton and the engine.
    assert served["served"]["memory_bytes"] > 200e6
    assert failed["served"] is None and "missing.txt" in failed["serving_failure"]
    assert 0 < failed["quality"]["divergence"]["kl"] < 0.01
    assert "missing.txt" in (tmp_path / "comparison.html").read_text()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_quantization_adds_variants(run, tiny_llama, tmp_path):
    (tmp_path / "text").write_text("some words " * 100)
    flags = "--quantization int8 --quantization int4 --text text --no-speed -o new/report.html"
    done = run(tiny_llama, *flags.split())
    heading, *rows = (line.split() for line in done.stdout.splitlines()[:4])
    assert not done.complaint and "Memory" not in heading and "510 tokens of text" in done.stdout
    exact, int8, int4 = (float(row[4]) for row in rows)
    assert exact == 0 < int8 < int4 and rows[2][-2:] == ["--quantization", "int4"]
    assert "Quality against size" in (tmp_path / "new/report.html").read_text()


def test_a_variant_takes_engine_flags(tmp_path):
    (odd := tmp_path / "a --b").mkdir()
    found = compare.read_variants(["it's mine --enforce-eager --block-size=32", str(odd)], ["int8"])
    first = {"model": "it's mine", "enforce_eager": True, "block_size": 32}
    assert [variant.settings for variant in found] == [
        EngineSettings(**first),
        EngineSettings(model=str(odd)),
        EngineSettings(**first, quantization="int8"),
    ]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["./absent"], "./absent"),
        (["MODEL"], "is given twice"),
        (["MODEL --host 127.0.0.1"], "--host is not an engine flag"),
        (["MODEL --dtype"], "expected one argument"),
        (["MODEL --dtype 'float16"], "No closing quotation"),
        (["MODEL --max-model-len 9999"], "above the context"),
        (["MODEL --max-model-len 100"], "needs a context of 192"),
        (["MODEL --speculative ./no-draft"], "./no-draft"),
        (["--quantization", "int3"], "one of int8, int4"),
        (["--workload", "idle"], "no workload 'idle'"),
        (["--workload", "busy", "--no-speed"], "cannot take --workload"),
        (["--max-kl", "nan"], "--max-kl must be 0 or more"),
        (["--max-perplexity-increase", "-1"], "must be 0 or more, not -1"),
        (["--text", "absent.txt"], "cannot read absent.txt"),
        (["-o", "MODEL/config.json"], "not an earlier report"),
        (["-o", "MODEL/config.json/report.html"], "cannot write"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, tiny_llama, tmp_path, words, complaint):
    done = run(tiny_llama, *(word.replace("MODEL", tiny_llama) for word in words))
    assert complaint in done.complaint
    assert not done.stderr and not any(tmp_path.iterdir())
