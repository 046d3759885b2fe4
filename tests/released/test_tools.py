"""Samples of the tools that need no server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

PEERS = Path(__file__).parents[2] / "benchmarks/peers.py"


def test_a_distillation_resumes_from_its_weights(sample, upwell_here):
    for path in Path("tiny").iterdir():
        os.utime(path, (1e9, 1e9))
    state = load_file("healed.checkpoint/state.safetensors")
    options = ["--data=text.txt", "--steps=4", "--length=16", "--learning-rate=0.05"]
    printed = upwell_here("distill", "tiny", "tiny", "-o", "healed", *options)
    assert printed.returncode == 0 and "Resuming after step 3 of 4" in printed.stderr
    assert f"loss {state['losses'][0]:.3f} ->" in printed.stdout
    name = "model.layers.0.mlp.up_proj.weight"
    start, end = (load_file(f"{folder}/model.safetensors")[name] for folder in ("tiny", "healed"))
    # Only the last step, which is the smallest, was left.
    assert 0 < (end - state[f"weights/{name}"]).norm() < (end - start).norm() / 4


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, inner in items for key, leaf in leaves(inner, (*path, name)).items()}


def test_a_comparison_replaces_its_report_and_can_be_set_beside_its_json(sample, upwell_here):
    Path("comparison.html").write_text(Path("comparison.html").read_text() + "the old report")
    variants = ["tiny", "tiny --kv-cache-dtype float32", "--text=text.txt", "--chunk-length=64"]
    done = upwell_here("compare", *variants, "--no-speed", "--json")
    assert done.returncode == 0, done.stderr
    found = leaves(json.loads(done.stdout))
    assert "the old report" not in Path("comparison.html").read_text()
    stored = leaves(sample("comparison.json"))
    assert stored.keys() <= found.keys()
    # The variants all but tie, so rounding may pick either.
    del stored["machine",], stored["on_gpu",], stored["recommended",]
    for path, value in stored.items():
        assert found[path] == (pytest.approx(value, rel=0.02, abs=0.04) if type(value) is float else value), (
            path
        )


def test_a_peer_race_counts_its_stored_runs(sample):
    (run,) = sample("peers/results.json")["runs"]
    command = [sys.executable, PEERS, "peers/peers.toml", "--output=peers/results.json", "--runs=1"]
    table = subprocess.check_output([*command, "--seconds=0"], text=True, timeout=240)
    assert f"{run['tokens_per_second']:.1f}" in table and "4 slots" in table
    assert "still to make" not in table
    (kept,) = sample("peers/results.json")["runs"]
    assert leaves(run).items() <= leaves(kept).items()
