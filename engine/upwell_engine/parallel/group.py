"""The collectives that join the ranks' results. For a single rank each does nothing."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

LOOPBACK = "127.0.0.1"
# For a rank that is slow to load. One that dies is noticed at once, without this.
PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    fixed_order: bool = False
    """Add in rank order. An all-reduce orders its sum by where a number lies in the buffer."""

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if self.size == 1 or len(x) == 0:
            return x
        # Two numbers have only one sum.
        if not self.fixed_order or self.size == 2:
            dist.all_reduce(x)
            return x
        first, *others = self._gather(x)
        total = first.float()
        for other in others:
            total = total + other
        return total.to(x.dtype)

    def join_columns(self, x: Tensor, width: int) -> Tensor:
        """The first `width` columns of the ranks' tensors, set side by side."""
        if self.size == 1:
            return x
        if len(x) == 0:
            return x.new_empty(0, width)
        return torch.cat(self._gather(x), dim=1)[:, :width].contiguous()

    def from_leader(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.broadcast(x, 0)
        return x

    def least(self, number: int) -> int:
        if self.size == 1:
            return number
        numbers = torch.tensor([number], device=self.device)
        dist.all_reduce(numbers, dist.ReduceOp.MIN)
        return int(numbers)

    def all(self, condition: bool) -> bool:
        return bool(self.least(int(condition)))

    def _gather(self, x: Tensor) -> list[Tensor]:
        # gloo fills them on a thread of its own, which is not in inference mode.
        with torch.inference_mode(False):
            parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return parts


ALONE = Group()


def open_rendezvous(size: int) -> dist.TCPStore:
    """Given only an address, the store would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, size, True, PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_rendezvous(port: int, size: int) -> dist.TCPStore:
    return dist.TCPStore(LOOPBACK, port, size, False, PATIENCE)


def join(store: dist.Store, rank: int, size: int, device: torch.device, deterministic: bool) -> Group:
    on_gpu = device.type == "cuda"
    # The first interface is the loopback.
    os.environ["NCCL_SOCKET_IFNAME" if on_gpu else "GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=PATIENCE,
        device_id=device if on_gpu else None,
    )
    return Group(rank, size, device, fixed_order=deterministic or not on_gpu)


def leave() -> None:
    """Does not wait for the other ranks, and ends any collective that does."""
    if dist.is_initialized():
        if dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
