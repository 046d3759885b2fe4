"""Sizes a CPU's steps from how fast this machine runs this model."""

from collections.abc import Callable

# Streams wait out each step. When none does, only a newcomer or a cancel waits.
PACED_SECONDS, UNPACED_SECONDS = 0.25, 1.0
# Shorter steps reuse the weights too little, and longer ones gain nothing.
FEWEST_PACED, FEWEST_UNPACED, MOST_TOKENS = 128, 192, 2048
TILE_ROWS = 32
PROBES = (32, 128, 128)


def token_budgets(prefill: Callable[[int], tuple[int, float]]) -> tuple[int, int]:
    """A step's budget while streams wait, and while none does.

    `prefill` runs up to so many tokens, and returns how many it ran and the seconds that they took.
    """
    rate = 0.0
    for wanted in PROBES:
        tokens, seconds = prefill(wanted)
        # Noise only ever adds time.
        rate = max(rate, tokens / seconds)
        if seconds > PACED_SECONDS:
            break

    def budget(seconds: float, fewest: int) -> int:
        return max(fewest, min(MOST_TOKENS, int(rate * seconds) // TILE_ROWS * TILE_ROWS))

    return budget(PACED_SECONDS, FEWEST_PACED), budget(UNPACED_SECONDS, FEWEST_UNPACED)
