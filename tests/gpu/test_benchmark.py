"""That the GPU check can fail. `make test-gpu` runs its stages, so nothing here does."""

import fcntl
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu import model, right, tune, workloads
from benchmarks.gpu.card import Card
from benchmarks.gpu.profiling import idle_share
from benchmarks.gpu.report import report
from benchmarks.gpu.results import Results
from benchmarks.gpu.servers import Progress
from benchmarks.gpu.sizes import SIZES
from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu import rowwise, self_check
from upwell_engine.kernels.gpu.tiles import tiles_for

LIMITS = {"stage": "card", "name": "limits", "GB/s": 3000.0, "TFLOP/s": 800.0}


@pytest.fixture
def card(gpu):
    return Card(gpu, torch.float16, replace(SIZES["tiny"], layers=1, settings={"max_num_batched_tokens": 2}))


def run_with(scripts, folder, monkeypatch, *flags):
    """Each stage is a line of Python, and does nothing unless `scripts` says so."""
    monkeypatch.setattr(
        gpu_check, "command", lambda stage, *_: [sys.executable, "-c", scripts.get(stage.name, "")]
    )
    status = gpu_check.main(["--out", str(folder), *flags])
    return status, {row["stage"]: row["error"] for row in Results(folder, "").read() if "error" in row}


def test_stages_are_picked_by_group_or_name_and_a_second_run_starts_afresh(tmp_path, monkeypatch):
    assert run_with({"int4": "exit(3)"}, tmp_path, monkeypatch, "--stage", "Right", "int4", "fp8") == (
        1,
        {"card": None, "tests": None, "model": None, "int4": "it exited with status 3", "fp8": None},
    )
    assert run_with({}, tmp_path, monkeypatch, "--stage", "fp8") == (0, {"card": None, "fp8": None})


def test_a_run_can_read_the_tiles_that_a_sweep_left_in_its_folder(tmp_path, monkeypatch):
    (tmp_path / "tiles.json").write_text("{}")
    monkeypatch.setenv("UPWELL_GPU_TILES", str(tmp_path / "tiles.json"))
    script = "import os; open(os.environ['UPWELL_GPU_TILES'])"
    assert run_with({"fp8": script}, tmp_path, monkeypatch, "--stage", "fp8")[0] == 0


def test_climbs_take_turns_across_batches_until_every_neighbour_is_tried(gpu, monkeypatch):
    monkeypatch.setattr(tune.Climb, "consider", lambda *_: None)
    bench, tiles = (
        SimpleNamespace(card=Card(gpu, torch.float16, SIZES["full"]), outputs=lambda *_: []),
        tiles_for(gpu),
    )
    firsts = [tiles.decode, tiles.prefill, tiles.for_rows(1)]
    climbs = [tune.Climb(bench, slot, tile) for slot, tile in enumerate(firsts)]
    batches = list(iter(lambda: tune.next_batch(climbs, 2), []))
    assert [[climb.slot for climb, _ in batch] for batch in batches[:3]] == [[0, 1], [2, 0], [1, 2]]
    for climb in climbs:
        given = [tile for batch in batches for each, tile in batch if each is climb]
        assert given == tune.neighbours(climb.first)


def test_without_a_card_nothing_else_is_tried(tmp_path, monkeypatch, capsys):
    status, stages = run_with({"card": "exit('no GPU')"}, tmp_path, monkeypatch)
    assert (status, list(stages)) == (1, ["card"])
    assert "no GPU" in capsys.readouterr().out


def test_a_check_that_raises_fails_the_run_though_its_stage_goes_on(tmp_path, monkeypatch):
    script = (
        "import pathlib; from benchmarks.gpu.results import Results\n"
        f"with Results(pathlib.Path({str(tmp_path)!r}), 'fp8').row('streams'): 1 / 0"
    )
    assert run_with({"fp8": script}, tmp_path, monkeypatch, "--stage", "fp8")[0] == 1
    assert "| fp8 | streams | ZeroDivisionError" in (tmp_path / "report.md").read_text()


def test_a_stage_that_hangs_is_ended_with_its_children(tmp_path):
    lock, log = tmp_path / "lock", tmp_path / "log"
    script = f"trap '' INT; exec 9>{lock}; flock 9; echo started; sleep 600 & wait"
    assert gpu_check.run(["sh", "-c", script], 5, log) == "it was stopped at its limit of 5 s"
    assert log.read_text() == "started\n"
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # It waits for as long as any of them lives.


def test_stages_that_all_run_to_their_limits_keep_the_budget_and_leave_time_for_the_last():
    stages, left = [gpu_check.CARD, *gpu_check.STAGES], 540
    for index in range(len(stages)):
        fair, limit = gpu_check.allowance(540, left, stages, index)
        assert 0.7 * stages[index].share < fair <= limit <= left
        left -= limit


def test_the_report_gives_shares_ratios_and_bars():
    speeds = [
        ("plain", "batch 1", {"tokens/s": 160.0, "ms": 6.25, "GB/s": 2430.0}),
        ("plain", "streams", {"tokens/s": 12000.0, "TFLOP/s": 400.0}),
        ("plain", "streams, penalties", {"tokens/s": 9000.0, "TFLOP/s": 320.0}),
        ("plain", "prefill", {"error": "out of memory"}),
        ("int4", "batch 1", {"tokens/s": 304.0, "GB/s": 1500.0}),
        ("fp8", "streams", {"tokens/s": 18000.0, "TFLOP/s": 600.0}),
        ("transformers", "streams", {"tokens/s": 1000.0, "TFLOP/s": 40.0}),
    ]
    text = report([LIMITS, *({"stage": stage, "name": name} | found for stage, name, found in speeds)])
    assert {
        "| plain | batch 1 | 160 | 6.25 | 81% of bandwidth |  |",
        "| plain | streams, penalties | 9,000 |  | 40% of matmul rate | 9 |",
        "| Share of bandwidth at batch 1 | at least 0.8 | 0.81 | met |",
        "| Output tokens/s on the streams | at least 13,000 | 12,000 | missed |",
        "| Prefill, ms | at most 215 |  | not measured |",
        "| int4 over 16 bits at batch 1 | at least 2 | 1.9 | missed |",
        "| fp8 over 16 bits on the streams | at least 1.4 | 1.5 | met |",
        "| plain | prefill | out of memory |",
    } <= set(text.splitlines())


class SteadyServer:
    """Every request gains a token in each step of 20 ms, by a clock of its own."""

    def __init__(self):
        self.left, self.lengths, self.batches = {}, [], []

    def perf_counter(self):
        return 0.02 * len(self.batches)

    def submit(self, prompt, reply):
        self.lengths.append((len(prompt), reply))
        self.left[name := str(len(self.lengths))] = reply
        return name

    def poll(self):
        self.batches.append(len(self.left))
        progress = [Progress(name, left == 1) for name, left in self.left.items()]
        self.left = {name: left - 1 for name, left in self.left.items() if left > 1}
        return progress

    def cancel(self, ids):
        assert set(ids) == set(self.left)


def test_the_real_streams_keep_256_requests_running_in_a_steady_state(monkeypatch):
    monkeypatch.setattr(workloads, "time", server := SteadyServer())
    done = workloads.streams(server, SIZES["full"])
    assert set(server.batches) == {256}
    assert done.output_tokens / done.seconds == pytest.approx(256 / 0.02)
    assert done.prompt_tokens == pytest.approx(done.output_tokens, rel=0.15)
    assert torch.tensor(server.lengths[256:]).float().mean(0).tolist() == pytest.approx([220, 220], rel=0.15)


def test_the_idle_share_counts_overlapping_kernels_once():
    assert idle_share([(18, 20), (10, 14), (11, 12), (13, 15)]) == pytest.approx(0.3)


@pytest.mark.parametrize("fault", [0.1, [0] * 999 + [1], [0] * 999 + [torch.nan]], ids=["all", "one", "nan"])
def test_logprobs_may_be_off_by_rounding_and_no_more(fault):
    truth, *rounding = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    ours, theirs = (truth + 0.03 * each for each in rounding)
    right.judge(ours, theirs, truth, {})
    with pytest.raises(ArithmeticError, match="further off"):
        right.judge(ours + torch.tensor(fault), theirs, truth, {})


def test_one_graph_that_replays_nothing_is_named(card, monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {})
    monkeypatch.setattr(right.kernels, "GraphedForward", right.WatchedGraphs)
    engine = model.start_engine(card, model.open_source(card))
    right.WatchedGraphs.latest().graphs[0].side_effect = None
    with pytest.raises(ArithmeticError, match=r"\{'1 decodes': [\d.]+, '1 mixed': [\d.]+\}"):
        right.check_graphs(card, right.WatchedGraphs.latest(), {})
    assert engine.info.fallbacks == []


def test_a_kernel_that_would_fall_back_fails_its_stage(card, monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {"activation": self_check.CASES["activation"]})
    monkeypatch.setattr(rowwise, "activate", lambda *_: 1 / 0)
    with pytest.raises(LoadError, match="activation"):
        model.start_engine(card, model.open_source(card))
