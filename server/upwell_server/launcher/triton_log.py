"""Decides which lines of Triton's output the operator sees, and finds the cause of a failed start."""

import contextlib
import re
import sys

OURS = "upwell: "
LOG_ENVIRONMENT = {
    # Triton would otherwise write each message as a JSON string.
    "TRITON_SERVER_ESCAPE_LOG_MESSAGES": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
}
FAILED_MODEL = re.compile(
    r"(?:failed to load|Poll failed for model directory) '(?P<model>.+?)'"
    r"(?: version \d+: [A-Z][a-z ]+)?: (?P<cause>.*)"
)
ERROR = re.compile(r"(?:E\d{4} [^\]]*\] |error: )(?P<cause>.+)")
USAGE = "Usage: tritonserver"
# What Triton says at every stop, and at every start on a machine without a GPU.
ROUTINE = re.compile(
    r"^Signal \(15\) received|^Error: Failed to initialize NVML"
    r"|^E\d{4} [^\]]*\] (?:CudaDriverHelper has not|unable to create stream for)"
)


def show(line: str) -> None:
    # A closed terminal must not stop the reading, or the child would block on a full pipe.
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


class TritonLog:
    """While Triton starts, only Upwell's own lines are shown. Once it is ready, errors and output are too."""

    def __init__(self, verbose: bool) -> None:
        self.ready = False
        self.failed_model: str | None = None
        self._verbose = verbose
        self._first_error: str | None = None
        self._last_line: str | None = None

    def take(self, line: str) -> None:
        routine = ROUTINE.match(line)
        if self._verbose or line.startswith(OURS) or (self.ready and not routine):
            show(line)
        if not routine and not self.ready:
            self._look_for_cause(line)

    def _look_for_cause(self, line: str) -> None:
        if self.failed_model is None and (failed := FAILED_MODEL.search(line)):
            _, ours, message = failed["cause"].partition(OURS)
            self.failed_model = message if ours else f"cannot load {failed['model']}: {failed['cause']}"
        if self._first_error is None and (error := ERROR.match(line)):
            self._first_error = error["cause"]
        if self._first_error is None and line.startswith(USAGE):
            self._first_error = self._last_line
        self._last_line = line.strip() or self._last_line

    def explain(self, failure: str) -> str:
        """`failure`, or what the log knows of its cause if Triton never became ready."""
        cause = self._first_error or self._last_line
        if self.ready or not cause:
            return failure
        return self.failed_model or f"{failure}: {cause} (--verbose shows its log)"
