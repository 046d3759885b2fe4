"""A script that downloads checkpoints, given as pairs of name and revision. If one fails, it prints why.

It is a process of its own because a download's threads cannot be interrupted, and Ctrl-C must not wait.
"""

import sys

from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.errors import EngineError

if __name__ == "__main__":
    try:
        for model, revision in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            fetch_checkpoint(model, revision or None)
    except EngineError as error:
        print(*str(error).splitlines())
        sys.exit(1)
