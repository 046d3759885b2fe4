"""One look for the progress bars of all compression commands."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

SECONDS_BETWEEN_LOGGED_UPDATES = 10


def progress(
    items: Iterable[Any] | None, description: str, *, total: int | None = None, unit: str = "step"
) -> Any:
    """A bar on stderr. Iterate over it, or pass no items and call its `update`."""
    interval = 0.1 if sys.stderr.isatty() else SECONDS_BETWEEN_LOGGED_UPDATES
    return tqdm(items, desc=description, total=total, unit=unit, mininterval=interval, dynamic_ncols=True)
