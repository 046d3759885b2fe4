"""How the work of Llama-3.1-8B is cut up for an H100. Only the kernel that plans attention runs."""

import itertools
import json
import random

import pytest
import torch

from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu import attention, matmul
from upwell_engine.kernels.gpu.graphs import StaticBatch
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.tiles import tiles_for
from upwell_engine.kernels.interface import Attention, Batch

H100 = Gpu(torch.device("cpu"), 90, 132)
# Not the H100's own, which a sweep may change.
TILES = tiles_for(Gpu(torch.device("cpu"), 80, 108))
LAYER = Attention(32, 8, 128, 1.0, None, None, None, None, torch.empty(0))


def planned(gpu, sequences, size, deterministic=False):
    """The rows of each sequence's tile, and its splits, in a graph. Each is (new tokens, context)."""
    integers, (counts, contexts) = Samples(gpu.device, torch.float16).integers, zip(*sequences, strict=True)
    ids, offsets = integers([0] * sum(counts)), integers([0, *itertools.accumulate(counts)])
    static = StaticBatch(size, 1, gpu.device)
    static.fill(
        Batch(ids, ids, ids, offsets, integers(contexts), integers([[0]] * len(counts)), ids[:1]), size
    )
    batch, found = static.view(size), {}
    for launch, tile in attention.launches(size, LAYER, H100, TILES, deterministic).items():
        ends, splits, first_parts = attention.make_plan(batch, launch).tolist()
        assert ends[-1] <= attention.most_programs(size, size, launch)
        free_part = launch.first_part
        for index, count in enumerate(counts):
            if programs := ends[index] - (ends[index - 1] if index else 0):
                assert index not in found
                assert programs == -(-4 * count // tile.rows) * splits[index]
                found[index] = tile.rows, splits[index]
                if splits[index] > 1:
                    assert first_parts[index] == free_part
                    free_part += count * splits[index]
        assert free_part <= launch.end_part
    return [found[index] for index in range(len(counts))]


@pytest.mark.parametrize(
    ("sequences", "size", "expected"),
    [
        ([(1, 32768)], 1, [(16, 32)]),
        ([(1, 300)] * 64 + [(1, 32768)], 80, [(16, 1)] * 64 + [(16, 32)]),
        ([(40, 32768)], 48, [(64, 11)]),
        ([(1, 300)] * 12 + [(500, 500)], 512, [(16, 5)] * 12 + [(64, 1)]),
        ([(1, 400)] * 256, 256, [(16, 1)] * 256),
    ],
    ids=["one long", "one long among short", "a turn on a long context", "a prompt among decodes", "full"],
)
def test_in_a_graph_each_sequence_has_its_own_tile_and_splits(gpu, sequences, size, expected):
    assert planned(gpu, sequences, size) == expected


def test_deterministic_attention_has_one_tile_and_no_splits(gpu):
    assert planned(gpu, [(1, 32768), (40, 32768)], 48, deterministic=True) == [(64, 1)] * 2


def test_no_batch_needs_more_programs_or_parts_than_its_graph_has(gpu):
    choose = random.Random(0).choice
    for count in [1, 2, 3, 5, 9, 30, 102, 300]:
        lengths = [1, 1, 1, 2] if count == 300 else [1, 4, 5, 16, 17, 33] if count < 102 else [5]
        sequences = [(choose(lengths), choose([40, 40, 900, 2**20])) for _ in range(count)]
        assert len(planned(gpu, sequences, sum(new for new, _ in sequences))) == count


@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_one_row_gives_every_multiprocessor_several_programs_of_a_matmul(outputs, inputs):
    tiles, splits = matmul.grid(1, outputs, inputs, TILES.for_rows(1), H100)
    assert 3 * 132 <= tiles * splits <= 4 * 132
    assert matmul.grid(8192, outputs, inputs, TILES.for_rows(8192), H100)[1] == 1


def test_the_kernels_take_up_a_sweeps_file(tmp_path, monkeypatch):
    best, file = TILES._replace(decode=TILES.decode._replace(keys=128)), tmp_path / "tiles.json"
    file.write_text(json.dumps({90: best.as_json()}))
    monkeypatch.setenv("UPWELL_GPU_TILES", str(file))
    assert GpuKernels(H100, torch.float16).tiles == best
    assert tiles_for(Gpu(H100.device, 120, 170)) == TILES
    file.write_text('{"90": {}}')
    with pytest.raises(LoadError, match=r"tiles\.json.*decode"):
        tiles_for(H100)
