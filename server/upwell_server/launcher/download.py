"""A script that downloads the checkpoints that it is given. If one fails, it prints why.

It is a process of its own because a download's threads cannot be interrupted, and Ctrl-C must not wait.
"""

import sys

from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.errors import EngineError

if __name__ == "__main__":
    try:
        for model in sys.argv[1:]:
            fetch_checkpoint(model)
    except EngineError as error:
        print(*str(error).splitlines())
        sys.exit(1)
