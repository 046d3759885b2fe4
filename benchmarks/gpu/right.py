"""Whether the model is right in its real shape: graphs against eager, and logprobs against transformers."""

import weakref
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.card import Card
from benchmarks.gpu.model import load_transformers, open_source, start_engine
from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.servers import Scored, Upwell
from benchmarks.gpu.workloads import random_prompt
from upwell_engine.kernels.gpu import kernels
from upwell_engine.kernels.gpu.graphs import GraphedForward
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.gpu.self_check import row_error

# float32 would be finer still, but it has no attention that fits at 32k tokens.
FINER = {torch.bfloat16: torch.float16, torch.float16: torch.float32}
# Of a row's length. Padding changes the order of sums, and unrelated rows are 1.4 apart.
GRAPH_TOLERANCE = 0.2
CHOICES = 4


class WatchedGraphs(GraphedForward):
    """Keeps the eager pass at hand, and counts each graph's replays."""

    latest: "weakref.ref[WatchedGraphs]"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.eager, WatchedGraphs.latest = self._forward, weakref.ref(self)
        self.graphs = [mock.Mock(side_effect=self._replays[size, False]) for size in self.sizes]
        self._replays |= {(size, False): each for size, each in zip(self.sizes, self.graphs, strict=True)}


def check(card: Card, results: Results) -> None:
    replies = _run_engine(card, results)
    # The engine fills the card, so transformers comes after it.
    card.gpu.release_unused_memory()
    if WatchedGraphs.latest():
        raise RuntimeError("the engine's memory was not released")
    networks = [load_transformers(card, dtype) for dtype in (FINER[card.dtype], card.dtype)]
    for name, choices in replies.items():
        with results.row(f"{name}, against transformers") as row:
            ours = torch.tensor([value for choice in choices for value in choice.logprobs.values()])
            truth, theirs = (torch.cat([_logprobs(each, choice) for choice in choices]) for each in networks)
            judge(ours, theirs, truth, row)


def judge(ours: Tensor, theirs: Tensor, truth: Tensor, row: Row) -> None:
    """Rounding adds up over the layers, so the yardstick is transformers' own error in the same type."""
    (mean, worst), (their_mean, their_worst) = (
        (float(error.mean()), float(error.max())) for error in ((ours - truth).abs(), (theirs - truth).abs())
    )
    row |= {"logprobs": len(ours), "mean error": mean, "worst": worst}
    row |= {"transformers' mean error": their_mean, "its worst": their_worst}
    if not their_mean < 0.25:
        raise ArithmeticError("transformers' two types disagree so much that a fault would not show")
    if not (mean <= 2 * their_mean + 0.002 and worst <= 3 * their_worst + 0.01):
        raise ArithmeticError("the logprobs are further off than rounding explains")


def _run_engine(card: Card, results: Results) -> dict[str, list[Scored]]:
    sizes, replies = card.sizes, {}
    with mock.patch.object(kernels, "GraphedForward", WatchedGraphs):
        server = Upwell(start_engine(card, open_source(card)))
    # First, since it writes to pages that the prefix cache would take for its own.
    with results.row("graphs, against eager") as row:
        check_graphs(card, WatchedGraphs.latest(), row)
    with results.row("a batch") as row:
        prompts = [random_prompt(sizes, length) for length in (1, sizes.short, 3 * sizes.short + 1)]
        replies["a batch"] = server.score(prompts, sizes.steps, prompt_logprobs=5)
        row["prompts"] = [len(prompt) for prompt in prompts]
    with results.row("a long context") as row:
        replies["a long context"] = server.score([random_prompt(sizes, sizes.long)], sizes.steps)
        row["prompt"] = sizes.long
    with results.row("forks") as row:
        replies["forks"] = _fork_on_a_full_pool(card, server, row)
    return replies


@torch.inference_mode()
def check_graphs(card: Card, graphed: WatchedGraphs, row: Row) -> None:
    """Each size gets a full step of decodes, and a padded one in which a prompt goes on beside decodes."""
    sizes, errors = card.sizes, {}

    def batch_of(spans: list[tuple[int, int]]) -> Any:
        batch = Samples(card.gpu.device, card.dtype).batch(spans)
        batch.ids.random_(sizes.vocabulary)
        return batch

    for smaller, size in zip([0, *graphed.sizes], graphed.sizes, strict=False):
        decodes = [(index % 7, index % 7 + 1) for index in range(min(size, sizes.streams))]
        few = decodes[: smaller // 2]
        steps = {"decodes": decodes} if size == len(decodes) else {}
        steps["mixed"] = [(sizes.prefill // 8, sizes.prefill // 8 + smaller + 1 - len(few)), *few]
        for kind, spans in steps.items():
            graphed.eager(batch_of([(0, end) for _, end in spans]))
            # The new tokens differ from those just stored, so a replay must store its own.
            replayed = graphed(batch := batch_of(spans)).clone()
            errors[f"{size} {kind}"] = row_error(replayed, graphed.eager(batch))
    row |= {"graphs": len(graphed.graphs), "steps": len(errors), "worst error": max(errors.values())}
    if wrong := {step: round(error, 2) for step, error in errors.items() if not error <= GRAPH_TOLERANCE}:
        raise ArithmeticError(f"these replays are off by this share of a row's length: {wrong}")
    if not all(graph.called for graph in graphed.graphs):
        raise RuntimeError("some graphs were never replayed")


def _fork_on_a_full_pool(card: Card, server: Upwell, row: Row) -> list[Scored]:
    """Only the highest pages are left, whose offsets are the first to overflow, and too few for all."""
    sizes, scheduler = card.sizes, server.engine.scheduler
    pool, length = scheduler.pool, sizes.short + 1
    taken = sorted(pool.allocate() for _ in range(pool.free))
    pool.release(taken[-CHOICES * (1 + (length + sizes.steps) // scheduler.page_size) :])
    prompts = [random_prompt(sizes, length) for _ in range(sizes.repeats)]
    choices = server.score(prompts, sizes.steps, CHOICES)
    row |= {"choices": len(choices), "pages in the pool": pool.total, "preemptions": scheduler.preemptions}
    if len({tuple(choice.tokens) for choice in choices}) <= len(prompts):
        raise ArithmeticError("each prompt's choices are all the same")
    return choices


@torch.inference_mode()
def _logprobs(network: Any, choice: Scored) -> Tensor:
    positions, tokens = torch.tensor(list(choice.logprobs), device=network.device).T
    ids, first = torch.tensor([choice.tokens[:-1]], device=network.device), int(positions.min())
    logits = network(ids, use_cache=False, logits_to_keep=len(choice.tokens) - first).logits[0]
    return logits.float().log_softmax(1)[positions - first, tokens].cpu()
