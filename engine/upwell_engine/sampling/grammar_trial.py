"""A script that compiles a grammar within limits, and is killed by a signal if it cannot.

llguidance's own limits do not cover compiling: a long chain of `$ref` overflows its stack, and a long regex
takes gigabytes. In the engine's process, either would end everyone's requests.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from threading import Thread, stack_size

CPU_SECONDS = 5
# Room for the most optional properties, each of which takes four.
MAX_PARSER_ITEMS = 5000
MEMORY_MIB = 256
# Far less than the engine's threads have, which leaves room for the masks that follow the first.
STACK_MIB = 2


def _compile(source: str, copies: int, seconds: float) -> None:
    # The extension alone: importing the package around it takes several times as long as all the rest.
    llguidance = import_module("_lib")
    signal.setitimer(signal.ITIMER_PROF, seconds)
    limits = llguidance.LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS)
    matchers = [llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0, limits=limits)]
    matchers[0].compute_bitmask()
    matchers += [matchers[0].deep_copy() for _ in range(copies)]
    os._exit(0)


if __name__ == "__main__":
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_MIB << 20)):
        with suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(kind, (most, most))
    stack_size(STACK_MIB << 20)
    Thread(
        target=_compile, args=(sys.stdin.buffer.read().decode(), int(sys.argv[1]), float(sys.argv[2]))
    ).start()
    sys.exit(1)  # Python first waits for the thread, so this stands only if that raised.
