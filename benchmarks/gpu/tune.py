"""Climbs from each tile that we ship to the fastest near it, and sets both against PyTorch's own kernels."""

import functools
import gc
import itertools
import json
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, Pool
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.card import Card, open_card
from benchmarks.gpu.results import TILES, Results
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.tiles import AttentionTile, MatmulTile, Tiles, tiles_for
from upwell_engine.kernels.interface import Attention
from upwell_engine.runtime.host import cpu_quota

Tile = AttentionTile | MatmulTile
Slot = str | int
"""`decode`, `prefill`, or the most rows of a matmul's tile."""
RANGES = {"warps": (2, 8), "stages": (2, 9), "programs": (0, 16), "inputs": (32, 512)}
SIDES = (16, 256)
# A smaller gain may be noise.
WORTHWHILE = 0.98
# For one timing of a case, and for a batch's timing or the last results.
SECONDS_TO_TIME, SECONDS_TO_FINISH = 0.005, 6


class Case(NamedTuple):
    ours: Callable[[], list[Tensor]]
    pytorch: Callable[[], object]


class Bench:
    """Each slot's cases. A layer's worth of weights or pages is larger than the L2 cache, as in serving."""

    def __init__(self, card: Card) -> None:
        # Imported late, as is the self-check: a worker must open its card before any kernel is defined.
        from upwell_engine.kernels.gpu.kernels import GpuKernels

        self.card, self.kernels, sizes = card, GpuKernels(card.gpu, card.dtype), card.sizes
        self.shipped, shorts = self.kernels.tiles, (sizes.neighbours, 1, sizes.short)
        self.cases: dict[Slot, dict[str, Case]] = {
            "decode": {
                "batch 1": self._attention((1, 1, sizes.short)),
                "streams": self._attention((sizes.streams, 1, 3 * sizes.median)),
                "long neighbour": self._attention((1, 1, sizes.long), shorts),
            },
            "prefill": {
                f"{length} tokens": self._attention((1, length, length))
                for length in (2 * sizes.short, sizes.prefill)
            },
        }
        self._dense = [card.normal(*shape) / shape[1] ** 0.5 for shape in sizes.matrices]
        packers = {method: GpuKernels(card.gpu, card.dtype, None, method) for method in ("int4", "int8")}
        packed = {method: list(map(each.pack_linear, self._dense)) for method, each in packers.items()}
        for most in self.shipped.matmul:
            rows = 1 if most == min(self.shipped.matmul) else most if card.is_real else sizes.short
            self.cases[most] = {f"{name}, {rows} rows": self._matmul(rows, packed[name]) for name in packed}

    def _attention(self, *groups: tuple[int, int, int]) -> Case:
        """Each group is a count of sequences, their new tokens, and their context."""
        card, sizes = self.card, self.card.sizes
        heads, kv_heads, width = sizes.heads, sizes.kv_heads, sizes.head_dim
        spans = [(context - new, context) for count, new, context in groups for _ in range(count)]
        batch = Samples(card.gpu.device, card.dtype).batch(spans)
        cache = card.normal(int(batch.page_table.max()) + 1, 2, kv_heads, 16, width)
        layer = Attention(heads, kv_heads, width, width**-0.5, None, None, None, None, cache)
        query = card.normal(len(batch.ids), sizes.hidden)
        unpaged = [
            (card.normal(count, heads, new, width), *card.normal(2, count, kv_heads, context, width))
            for count, new, context in groups
        ]
        attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
        return Case(
            lambda: [self.kernels.attend(query, layer, batch)],
            lambda: [attend(q, k, v, is_causal=q.shape[2] > 1) for q, k, v in unpaged],
        )

    def _matmul(self, rows: int, packed: list[Any]) -> Case:
        inputs = [self.card.normal(rows, weight.shape[1]) for weight in self._dense]
        return Case(
            lambda: list(map(self.kernels.linear, inputs, packed)),
            lambda: list(map(F.linear, inputs, self._dense)),
        )

    def outputs(self, slot: Slot, tile: Tile) -> list[Tensor]:
        """Of the slot's cases, with this tile, which stays in use."""
        if isinstance(slot, int):
            self.kernels.tiles = self.shipped._replace(matmul={slot: tile})
        else:
            self.kernels.tiles = self.shipped._replace(**{slot: tile})
        return [output for case in self.cases[slot].values() for output in case.ours()]

    def microseconds(self, work: Callable[[], object]) -> float:
        """In a graph, as Python launches more slowly than small kernels run."""
        launches = min(self.card.sizes.launches, math.ceil(SECONDS_TO_TIME / self.card.seconds_of(work)))

        def repeated() -> None:
            with self.kernels.one_step():
                for _ in range(launches):
                    work()

        return 1e6 * self.card.seconds_of(*self.card.gpu.capture([repeated])) / launches


@dataclass
class Climb:
    bench: Bench
    slot: Slot
    best: Tile
    times: dict[Tile, list[float]] = field(default_factory=dict)
    tried: set[Tile] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.first, self._expected = self.best, self.bench.outputs(self.slot, self.best)
        self.tried.add(self.best)
        self.consider(self.best)

    def untried(self) -> list[Tile]:
        fresh = [tile for tile in neighbours(self.best) if tile not in self.tried]
        return fresh[: self.bench.card.sizes.candidates - len(self.tried)]

    def consider(self, tile: Tile) -> None:
        from upwell_engine.kernels.gpu.self_check import TOLERANCE, row_error

        errors = list(map(row_error, self.bench.outputs(self.slot, tile), self._expected))
        if not all(error <= TOLERANCE for error in errors):
            raise ArithmeticError(f"its results are {errors} away from the shipped tile's")
        self.times[tile] = [
            self.bench.microseconds(case.ours) for case in self.bench.cases[self.slot].values()
        ]
        print(self.slot, tile, [f"{each:.1f} µs" for each in self.times[tile]])
        new, old = (statistics.geometric_mean(self.times[each]) for each in (tile, self.best))
        if new < WORTHWHILE * old:
            self.best = tile


def neighbours(tile: Tile) -> list[Tile]:
    """One field halved or doubled, or a side together with the warps that share it."""
    now = tile._asdict()
    moves = [{"stages": tile.stages + step} for step in (-2, -1, 1, 2)]
    side = "rows" if isinstance(tile, AttentionTile) else "outputs"
    for names in [*([name] for name in now if name != "stages"), [side, "warps"]]:
        moves += [{name: math.floor(now[name] * factor) for name in names} for factor in (0.5, 2)]
    moves += [{"programs": 0 if tile.programs else 2}]

    def is_allowed(name: str, value: int) -> bool:
        low, high = RANGES.get(name, SIDES)
        return low <= value <= high

    allowed = (move for move in moves if all(is_allowed(*each) for each in move.items()))
    return [each for each in dict.fromkeys(tile._replace(**move) for move in allowed) if each != tile]


def next_batch(climbs: list[Climb], size: int) -> list[tuple[Climb, Tile]]:
    """The climbs take turns, so that each has had its share whenever time runs out."""
    batch: list[tuple[Climb, Tile]] = []
    while len(batch) < size and (unfinished := list(filter(Climb.untried, climbs))):
        climb = min(unfinished, key=lambda each: len(each.tried))
        climb.tried.add(tile := climb.untried()[0])
        batch.append((climb, tile))
    return batch


@functools.cache
def _workers_bench(size: str) -> Bench:
    return Bench(open_card(size))


def _compile(size: str, slot: Slot, tile: Tile) -> None:
    """Leaves its kernels in the compiler's cache on disk."""
    bench = _workers_bench(size)
    bench.outputs(slot, tile)
    bench.card.now()


def _finish(pool: Pool, jobs: list[AsyncResult[None]], deadline: float) -> None:
    """Afterwards no worker uses the card, so timings have it to themselves."""
    for job in jobs:
        job.wait(max(0, deadline - time.monotonic()))
    if not all(job.ready() for job in jobs):
        pool.terminate()


def sweep(card: Card, results: Results, size: str, deadline: float) -> None:
    """A tile takes seconds to compile and milliseconds to time, so other processes compile each batch."""
    # A worker holds over 5 GB of the card, and this process over twice that.
    workers = max(1, min(cpu_quota() - 1, card.gpu.memory()[0] // (9 * 10**9)))
    tiles, enough = tiles_for(card.gpu), deadline - 2 * SECONDS_TO_FINISH
    shipped = {"decode": tiles.decode, "prefill": tiles.prefill} | tiles.matmul
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        # In the first batch the workers build their benches, while this process builds its own.
        first = itertools.islice(itertools.cycle(shipped.items()), workers)
        jobs = [pool.apply_async(_compile, (size, *each)) for each in first]
        bench = Bench(card)
        gc.freeze()
        _finish(pool, jobs, enough)
        climbs = [Climb(bench, slot, tile) for slot, tile in shipped.items()]
        pytorch = {
            slot: [bench.microseconds(case.pytorch) for case in cases.values()]
            for slot, cases in bench.cases.items()
        }
        while time.monotonic() < enough and (batch := next_batch(climbs, workers)):
            jobs = [pool.apply_async(_compile, (size, climb.slot, tile)) for climb, tile in batch]
            _finish(pool, jobs, enough)
            for (climb, tile), job in zip(batch, jobs, strict=True):
                if time.monotonic() < deadline - SECONDS_TO_FINISH:
                    _try(climb, tile, job, results)
            _save(card, results, climbs)
    for climb in climbs:
        results.add(f"tile {climb.slot}", best=tuple(climb.best), timed=len(climb.times))
        times = climb.times[climb.first], climb.times[climb.best], pytorch[climb.slot]
        for name, *each in zip(bench.cases[climb.slot], *times, strict=True):
            results.add(name, **dict(zip(["shipped µs", "best µs", "PyTorch's µs"], each, strict=True)))
    if all(len(climb.times) == 1 for climb in climbs):
        raise RuntimeError("no other tile was timed; the log says why")


def _try(climb: Climb, tile: Tile, compiling: AsyncResult[None], results: Results) -> None:
    try:
        compiling.get(0)
    except Exception as error:  # It is too large, or time ran out.
        print(f"{climb.slot} {tile} is left out: {type(error).__name__} {str(error)[-200:]}")
        return
    try:
        climb.consider(tile)
    except ArithmeticError as error:
        results.add(f"{climb.slot} {tile}", error=str(error))


def _save(card: Card, results: Results, climbs: list[Climb]) -> None:
    best = {climb.slot: climb.best for climb in climbs}
    tiles = Tiles(best.pop("decode"), best.pop("prefill"), best)
    (results.folder / TILES).write_text(json.dumps({card.gpu.capability: tiles.as_json()}, indent=2))
