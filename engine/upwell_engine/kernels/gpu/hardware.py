"""One GPU, and everything we ask of the CUDA runtime other than launching kernels."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Work = Callable[[], object]


@dataclass
class Gpu:
    device: torch.device
    capability: int
    """75 for a T4, 80 for an A100, 90 for an H100."""
    multiprocessors: int

    @property
    def is_before_ampere(self) -> bool:
        """Such a GPU lacks bfloat16, and has only 64 KiB of shared memory for each program."""
        return self.capability < 80

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= 89

    def memory(self) -> tuple[int, int]:
        """Free and total bytes. What PyTorch has cached counts as used."""
        torch.cuda.synchronize(self.device)
        return torch.cuda.mem_get_info(self.device)

    def release_unused_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def pin(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """A graph of each. They share memory, so none may leave a result in a tensor that it made itself."""
        # A stream of their own: destroying a graph frees the cuBLAS workspace of all that share its stream.
        stream, pool, replays = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle(), []
        torch.cuda.synchronize(self.device)
        # A collection could destroy an older graph, which is illegal during a capture.
        gc.collect()
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # `torch.cuda.graph` does not restore the stream if a capture fails; this does.
            with torch.cuda.stream(stream):
                # Compiling, cuBLAS's workspace for this stream and NCCL's set-up cannot be captured.
                for work in works:
                    work()
                for work in works:
                    graph = torch.cuda.CUDAGraph()
                    # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                        work()
                    replays.append(graph.replay)
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.synchronize(self.device)
        return list(replays)


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def open_gpu(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    return Gpu(torch.device("cuda", index), 10 * found.major + found.minor, found.multi_processor_count)
