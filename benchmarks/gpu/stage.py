"""One stage's process. Arguments: its name, `full` or `tiny`, the results' folder, and its fair seconds."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks.gpu.results import Results


def run(name: str, size: str, folder: str, seconds: str) -> None:
    deadline, results = time.monotonic() + float(seconds), Results(Path(folder), name)
    # Imported late: the card must be open first, and transformers takes seconds that some stages can save.
    from benchmarks.gpu.card import measure_limits, open_card

    card = open_card(size)
    if name == "card":
        measure_limits(card, results)
    elif name == "tiles":
        from benchmarks.gpu.tune import sweep

        sweep(card, results, size, deadline)
    else:
        from benchmarks.gpu import fast, profiling, right

        stages = {"model": right.check, "transformers": fast.time_transformers, "profile": profiling.profile}
        stages.get(name, fast.time_engine)(card, results)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGINT)
    status = 0
    try:
        run(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        status = 1
    # An orderly exit would wait for transformers' thread, and for any kernel that hangs.
    os._exit(status)
