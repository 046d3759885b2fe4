from pathlib import Path

import psutil

from tests.support.serving import is_alive

# A helper that leaves its session and ignores SIGTERM is the hardest kind of process to clean up after.
START_A_HELPER = """subprocess.run("trap '' TERM; sleep 600 &", shell=True, start_new_session=True)"""


def triton_of(server):
    return next(child for child in psutil.Process(server.pid).children() if child.name() == "tritonserver")


class Footprint:
    """The processes, shared memory and run directory that a server has now. Or only what its Triton has."""

    def __init__(self, server, of_triton=False):
        triton = triton_of(server)
        self.processes = server.processes()
        self.paths = {Path(m.path) for m in triton.memory_maps() if m.path.startswith("/dev/shm/")}
        assert self.paths
        if of_triton:
            self.processes = {each for each in self.processes if each.ppid() != server.pid} | {triton}
        else:
            self.paths.add(Path(triton.environ()["UPWELL_RUN_DIRECTORY"]))
        assert all(path.exists() for path in self.paths)

    def left(self):
        return [*filter(is_alive, self.processes), *filter(Path.exists, self.paths)]
