"""The training loop of every kind of student."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from upwell_export.compression.progress import progress
from upwell_export.distill.checkpoint import Checkpoint
from upwell_export.distill.recipe import Recipe
from upwell_export.errors import ExportError

LARGEST_GRADIENT_NORM = 1.0
# A matrix with this share of exact zeros has been pruned, and training keeps them.
PRUNED_SHARE = 0.05
MOMENTS = ("step", "exp_avg", "exp_avg_sq")

Phase = dict[str, Parameter]
"""Parameters that learn together, in float32, while the others stay as they are stored."""


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0

    def __str__(self) -> str:
        tenth = max(1, len(self.losses) // 10)
        first, last = (sum(part) / tenth for part in (self.losses[:tenth], self.losses[-tenth:]))
        minutes = self.cpu_seconds / 60
        return (
            f"Training: {len(self.losses)} steps in {minutes:.1f} CPU-minutes, loss {first:.3f} -> {last:.3f}"
        )


def train(
    student: Module,
    phases: list[Phase],
    backward: Callable[[int], float],
    recipe: Recipe,
    checkpoint: Checkpoint | None,
) -> History:
    """`backward` takes a step's number, adds its gradients to the student's, and returns its loss."""
    run = _Run(student, phases, recipe)
    if checkpoint and (state := checkpoint.state()):
        try:
            run.restore(state)
        except KeyError as error:
            raise checkpoint.refusal(f"lacks {error}") from None
        del state
        print(f"Resuming after step {run.step} of {recipe.steps}, from {checkpoint.folder}", file=sys.stderr)
    saved_at = time.monotonic()
    with (
        progress(None, "Distilling", total=recipe.steps) as bar,
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        _held_signals(bool(checkpoint)) as received,
    ):
        bar.n = bar.initial = bar.last_print_n = run.step
        while run.step < recipe.steps:
            bar.set_postfix(loss=f"{run.advance(backward):.3f}", refresh=False)
            # The last step is saved too, in case the output cannot be written.
            due = received or run.step == recipe.steps
            if checkpoint and (due or time.monotonic() - saved_at >= checkpoint.interval):
                checkpoint.save(run.state())
                saved_at = time.monotonic()
                if received:
                    bar.close()
                    message = f"Saved step {run.step} in {checkpoint.folder}. Run this again to resume."
                    print(message, file=sys.stderr)
                    raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
            # Only after the save: Ctrl-C also ends a `tee` that reads the bar, and writing to it then fails.
            bar.update()
    student.eval().zero_grad()
    return run.history


class _Run:
    def __init__(self, student: Module, phases: list[Phase], recipe: Recipe) -> None:
        self.history = History()
        self._student, self._phases, self._recipe = student.train(), phases, recipe
        self._starts = [index * recipe.steps // len(phases) for index in range(len(phases) + 1)]
        self._dtypes = {name: each.dtype for phase in phases for name, each in phase.items()}
        self._index = -1
        self._optimizer: torch.optim.Optimizer
        self._zeros: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        return len(self.history.losses)

    def advance(self, backward: Callable[[int], float]) -> float:
        began = time.process_time()
        self._reach(self.step)
        phase, (start, end) = self._phases[self._index], self._starts[self._index : self._index + 2]
        torch.default_generator.manual_seed(self._recipe.seed * 1_000_003 + self.step)  # For dropout.
        loss = backward(self.step)
        for name, zeros in self._zeros.items():
            if (gradient := phase[name].grad) is not None:
                gradient.masked_fill_(zeros, 0)
        if not torch.nn.utils.clip_grad_norm_(phase.values(), LARGEST_GRADIENT_NORM).isfinite():
            raise ExportError(f"Training diverged at step {self.step + 1}. Try a lower learning rate.")
        self._optimizer.param_groups[0]["lr"] = self._recipe.rate(self.step - start, end - start)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.history.losses.append(loss)
        self.history.cpu_seconds += time.process_time() - began
        return loss

    def _reach(self, step: int) -> None:
        """Begins the phase that `step` belongs to, if it has not begun."""
        if (index := sum(start <= step for start in self._starts) - 1) == self._index:
            return
        self._index, phase = index, self._phases[index]
        self._student.requires_grad_(False)
        for earlier in self._phases[:index]:
            for name, each in earlier.items():
                each.data = each.data.to(self._dtypes[name])
        self._zeros = {}
        for name, each in phase.items():
            each.data = each.data.float().contiguous()
            each.requires_grad_()
            # All zeros is how some layers start, and those must learn.
            if each.dim() > 1 and PRUNED_SHARE <= 1 - each.count_nonzero() / each.numel() < 1:
                self._zeros[name] = each == 0
        # Without weight decay, a weight whose gradient is always zero never moves.
        self._optimizer = torch.optim.Adam(phase.values(), betas=(0.9, 0.98), fused=True)

    def _changed(self) -> dict[str, Tensor]:
        """Buffers too: batch norms keep their statistics there."""
        kept = self._student.state_dict().keys()
        buffers = {name: each for name, each in self._student.named_buffers() if name in kept}
        return buffers | {
            name: each for phase in self._phases[: self._index + 1] for name, each in phase.items()
        }

    def state(self) -> dict[str, Tensor]:
        state = {f"weights/{name}": each for name, each in self._changed().items()}
        for name, each in self._phases[self._index].items():
            state |= {f"{kind}/{name}": value for kind, value in self._optimizer.state.get(each, {}).items()}
        numbers = {"losses": self.history.losses, "cpu_seconds": self.history.cpu_seconds}
        return state | {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.history = History(state["losses"].tolist(), state["cpu_seconds"].item())
        self._reach(self.step - 1)
        for name, each in self._changed().items():
            each.data.copy_(state[f"weights/{name}"])
        for name, each in self._phases[self._index].items():
            if f"step/{name}" in state:  # A parameter that the loss does not reach has no moments.
                self._optimizer.state[each] = {kind: state[f"{kind}/{name}"].clone() for kind in MOMENTS}


@contextmanager
def _held_signals(wanted: bool) -> Iterator[list[int]]:
    """Lists the first request to stop, so that the step can finish and be saved. A second acts at once."""
    received: list[int] = []
    can = wanted and threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if can else ()

    def hold(number: int, _: object) -> None:
        received.append(number)
        handlers.close()

    with ExitStack() as handlers:
        for number in numbers:
            if (former := signal.getsignal(number)) is not signal.SIG_IGN:
                handlers.callback(signal.signal, number, former or signal.SIG_DFL)
                signal.signal(number, hold)
        yield received
    if received:  # It came as the last step ended.
        signal.raise_signal(received[0])
