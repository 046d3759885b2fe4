"""Responses reach Triton through /dev/shm, of which Docker gives a container 64 MiB."""

import shutil

from upwell_engine.errors import InvalidArgument
from upwell_server.triton.tensors import Outputs

MIB = 2**20
ALWAYS_FITS = MIB // 4
"""A model's region starts at 1 MiB."""
SLACK = 4 * MIB
"""The region grows by whole MiB, for each tensor."""


def require_room(last_response: Outputs) -> None:
    """A last response that cannot be sent still closes its sender, and its client would wait for ever."""
    size = sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in last_response.values())
    if size > ALWAYS_FITS and size + SLACK > (free := shutil.disk_usage("/dev/shm").free):
        raise InvalidArgument(
            f"the answer needs {(size + SLACK) / MIB:.1f} MiB of the server's /dev/shm, which has "
            f"{free / MIB:.1f} MiB free; stream it, ask for less, or raise that size (Docker's --shm-size)"
        )
