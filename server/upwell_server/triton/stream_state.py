"""What `generation` tells `postprocessing` about each row of ids.

Triton makes each response of a stream an unrelated request to the next step, with no end-of-stream
signal and none of the ensemble's inputs. So all that the text depends on travels with the ids.
"""

import msgspec


class StreamState(msgspec.Struct, kw_only=True, omit_defaults=True):
    stream: str = ""
    """Shared by the responses to one Triton request."""
    request: str = ""
    """The engine's id for this row, by which it can be cancelled."""
    sequence: int = 0
    unfinished: bool = False
    """More ids of this sequence follow."""
    last: bool = False
    prompt_tokens: int = 0
    """How many of the ids repeat the prompt."""
    stop: tuple[str, ...] = ()
    stop_after: int = 0
    """How many of the new ids come too early to stop, because of min_tokens."""
    include_stop: bool = True
    skip_special_tokens: bool = True
    error: tuple[str, str] | None = None
    """A code and a message, for postprocessing to raise."""
