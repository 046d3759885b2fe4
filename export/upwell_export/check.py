"""Compares an artifact with its source, and times it."""

import time
from dataclasses import dataclass

import numpy as np

from upwell_export.checkpoints import next_step
from upwell_export.errors import CheckFailed, explained
from upwell_export.layout import Case, unmasked
from upwell_export.source import MASK, Arrays, Run, Source, Tensor

DECODED_TOKENS = 10


@dataclass(frozen=True)
class Agreement:
    """One output against the source's, over every shape that was checked."""

    output: str
    max_difference: float
    mse: float
    cosine: float
    largest: float  # The largest magnitude in the source's output.

    def __str__(self) -> str:
        return (
            f"{self.output}: max difference {self.max_difference:.2e}, "
            f"MSE {self.mse:.2e}, cosine {self.cosine:.6f}"
        )


def compare(run: Run, outputs: list[Tensor], cases: list[Case]) -> list[Agreement]:
    pairs: dict[str, list[np.ndarray]] = {tensor.name: [] for tensor in outputs}
    for inputs, expected in cases:
        with explained(f"The export fails on {describe(inputs)}.", CheckFailed):
            actual = run(inputs)
        for tensor in outputs:
            want, got = expected[tensor.name], actual[tensor.name]
            if (want.shape, want.dtype) != (got.shape, got.dtype):
                raise CheckFailed(
                    f"On {describe(inputs)}, the export's {tensor.name} is {got.dtype} {list(got.shape)}, "
                    f"and the source's is {want.dtype} {list(want.shape)}."
                )
            pairs[tensor.name].append(np.stack([unmasked(tensor, each, inputs) for each in (want, got)]))
    return [_measure(name, *np.concatenate(parts, axis=1)) for name, parts in pairs.items()]


def _measure(name: str, want: np.ndarray, got: np.ndarray) -> Agreement:
    # Infinities and NaNs must sit in the same places. They then take no part in the figures.
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        raise CheckFailed(f"The export and its source have infinities or NaNs at different places in {name}.")
    if not finite.any():
        raise CheckFailed(f"The source's {name} holds no finite number, so there is nothing to compare.")
    want, got = want[finite], got[finite]
    norms = np.linalg.norm(want) * np.linalg.norm(got)
    cosine = want @ got / norms if norms else float(np.array_equal(want, got))
    difference = np.abs(want - got)
    figures = difference.max(), np.square(difference).mean(), min(cosine, 1), np.abs(want).max()
    return Agreement(name, *map(float, figures))


def require(agreements: list[Agreement], tolerance: float | None, min_cosine: float | None) -> None:
    for each in agreements:
        if tolerance is not None and each.max_difference > tolerance * max(1, each.largest):
            allowed = tolerance * max(1, each.largest)
            raise CheckFailed(
                f"The export differs from its source. {each}. --tolerance allows {allowed:.2e}."
            )
        if min_cosine is not None and each.cosine < min_cosine:
            raise CheckFailed(f"The export differs from its source. {each}. --min-cosine is {min_cosine}.")


def compare_decoding(run: Run, source: Source) -> tuple[int, int]:
    """Decodes a left-padded batch through the artifact's own cache.

    Returns how many of the tokens the source also chooses, reading each row alone, and their total.
    """
    assert source.from_ids
    inputs = next(
        probe for probe in source.probes if not probe[MASK][:, 0].all() or probe is source.probes[-1]
    )
    rows = [
        ids[mask[-len(ids) :] > 0].tolist()
        for ids, mask in zip(inputs["input_ids"], inputs[MASK], strict=True)
    ]
    steps = min(DECODED_TOKENS, source.max_sizes.get("total_length", 2**16) - inputs[MASK].shape[1])
    for _ in range(steps):
        outputs = run(inputs)
        chosen = outputs["logits"][:, -1:].argmax(axis=-1)
        for row, token in zip(rows, chosen, strict=True):
            row.append(int(token[0]))
        inputs = next_step(inputs, outputs, chosen)
    agreed = 0
    for row in rows:
        logits = source.run(source.from_ids([row[:-1]]))["logits"][0, -steps:]
        # Where two tokens tie within rounding, either is right.
        agreed += int((logits[np.arange(steps), row[-steps:]] >= logits.max(axis=1) - 1e-3).sum())
    return agreed, steps * len(rows)


def time_runs(run: Run, inputs: Arrays) -> dict[str, float]:
    """Percentiles in milliseconds, over 100 runs, or as few as 10 when they take more than a second."""
    run(inputs)
    seconds: list[float] = []
    while len(seconds) < 10 or (len(seconds) < 100 and sum(seconds) < 1):
        start = time.perf_counter()
        run(inputs)
        seconds.append(time.perf_counter() - start)
    return {f"p{rank}": float(np.percentile(seconds, rank)) * 1000 for rank in (50, 95, 99)}


def describe(inputs: Arrays) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in list(inputs.items())[:3])
