"""Decides which lines of Triton's output the operator sees, and finds the cause of a failed start."""

import contextlib
import re
import sys

OURS = "upwell: "
# With this, Triton writes messages as they are, not as JSON strings.
LOG_ENVIRONMENT = {"TRITON_SERVER_ESCAPE_LOG_MESSAGES": "0", "PYTHONUNBUFFERED": "1"}
FAILED_MODEL = re.compile(r"failed to load '(?P<model>.+?)' version \d+: (?:[A-Z][a-z ]+: )?(?P<cause>.*)")
ERROR = re.compile(r"(?:E\d{4} [^\]]*\] |error: )(?P<cause>.+)")


class TritonLog:
    """While Triton starts, only Upwell's own lines are shown. Once it is ready, every line is."""

    def __init__(self, verbose: bool) -> None:
        self.show_all = verbose
        self.failed_model: str | None = None
        self._first_error: str | None = None
        self._last_line: str | None = None
        self._shown: set[str] = set()

    def take(self, line: str) -> None:
        if self.show_all or (line.startswith(OURS) and line not in self._shown):
            # A closed terminal must not stop the reading, or Triton would block on a full pipe.
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr, flush=True)
            if not self.show_all:
                self._shown.add(line)
        if self.failed_model is None and (failed := FAILED_MODEL.search(line)):
            _, ours, message = failed["cause"].partition(OURS)
            self.failed_model = message if ours else f"cannot load {failed['model']}: {failed['cause']}"
        if self._first_error is None and (error := ERROR.match(line)):
            self._first_error = error["cause"]
        self._last_line = line.strip() or self._last_line

    def explain(self, ending: str) -> str:
        """One line that says why Triton never became ready."""
        if self.failed_model:
            return self.failed_model
        cause = self._first_error or self._last_line
        return f"{ending}: {cause} (--verbose shows its log)" if cause else ending
