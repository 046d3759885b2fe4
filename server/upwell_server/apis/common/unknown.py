"""What a request holds that Upwell does not know: ignored, unless it looks like a slip."""

import difflib
import logging
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

from pydantic_core import PydanticCustomError

MAX_LOGGED = 256
NEAR = 0.8

log = logging.getLogger(__name__)
_logged: set[str] = set()


def log_ignored(what: str) -> None:
    """Once for each. Callers choose the names, so there is a bound."""
    if what not in _logged and len(_logged) < MAX_LOGGED:
        _logged.add(what)
        last = "; further ones will not be logged" if len(_logged) == MAX_LOGGED else ""
        log.warning("ignoring %s%s", what, last)


def check_names(given: Mapping[str, Any], known: Collection[str], is_strict: bool) -> None:
    """A name is a slip if it is near one that is known, and that the object lacks."""
    unknown = (key[:64] for key, value in given.items() if key not in known and value is not None)
    # Comparing names is slow, and a body can hold very many.
    for key in islice(unknown, max(8, len(known))):
        near = difflib.get_close_matches(key.lower(), [name for name in known if name not in given], 1, NEAR)
        if near or is_strict:
            hint = f"; did you mean {near[0]}?" if near else ""
            raise PydanticCustomError("unsupported", f"is not supported{hint}", {"key": key})
        log_ignored(f"the unknown field {key!r}")
