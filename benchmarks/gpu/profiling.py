"""Where the GPU's time goes: in which kernels, and in none."""

import math
from collections import Counter
from dataclasses import replace

from torch import profiler
from torch.autograd import DeviceType

from benchmarks.gpu import workloads
from benchmarks.gpu.card import Card
from benchmarks.gpu.fast import warm_engine
from benchmarks.gpu.model import open_source
from benchmarks.gpu.report import BATCH_1, STREAMS
from benchmarks.gpu.results import PROFILE, Results


def idle_share(spans: list[tuple[float, float]]) -> float:
    """Of the time from the first start to the last end, how much no span covers."""
    busy, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return 1 - busy / (reached - min(spans)[0])


def profile(card: Card, results: Results) -> None:
    server = warm_engine(card, open_source(card))
    sizes = replace(card.sizes, window=card.sizes.window / 4)
    loads = {
        BATCH_1: lambda trace: workloads.step_seconds(server, sizes, [sizes.short], trace),
        STREAMS: lambda trace: workloads.streams(server, sizes, trace),
    }
    # The GPU alone, since tracing the host would slow it and so add idle time.
    device = "CUDA" if card.is_real else "CPU"
    for name, load in loads.items():
        with results.row(f"profile of {name}") as row:
            load(trace := profiler.profile(activities=[getattr(profiler.ProfilerActivity, device)]))
            kernels = [event for event in trace.events() if event.device_type == getattr(DeviceType, device)]
            if not kernels:
                raise RuntimeError("the profiler saw no kernels")
            idle = idle_share([(event.time_range.start, event.time_range.end) for event in kernels])
            calls, times = Counter(event.name for event in kernels), Counter()
            for event in kernels:
                times[event.name] += event.time_range.elapsed_us()
            with (results.folder / PROFILE).open("a") as file:
                print(
                    f"{name}: idle for {idle:.1%} of the time\n share    calls  µs a call  kernel", file=file
                )
                for kernel, spent in times.most_common(40):
                    figures = f"{spent / times.total():6.1%} {calls[kernel]:8} {spent / calls[kernel]:10.1f}"
                    print(f"{figures}  {kernel[:150]}", file=file)
                print(file=file)
            row["idle"] = f"{idle:.1%}"
            row["largest"] = ", ".join(f"{k[:40]} {v / times.total():.0%}" for k, v in times.most_common(4))
