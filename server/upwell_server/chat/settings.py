"""Conversation settings: flags of `upwell serve`, and the keys of chat/1/model.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.options import Options, integer, json_object, option

CHAT_SETTINGS_FILE = "chat/1/model.json"
REDIS_VARIABLE = "UPWELL_REDIS"
"""Stands in for the setting, which keeps a password out of files and process lists."""


def redis_url(name: str, value: Any) -> str:
    """Never quotes the value, which may hold a password."""
    try:
        parts = urlsplit(value if isinstance(value, str) else "")
        is_tcp = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        has_database = not parts.path.strip("/") or parts.path.strip("/").isdecimal()
        # An @ further on means that a password was cut at a character which needed escaping.
        is_whole = "@" not in parts.query + parts.fragment
        if is_whole and ((is_tcp and has_database) or (parts.scheme == "unix" and parts.path)):
            return str(value)
    except ValueError:
        pass
    raise InvalidArgument(
        f"{name} must be a URL such as redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or "
        "unix://PATH, with the password percent-encoded"
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class ChatSettings(Options):
    redis: str | None = option(
        None,
        redis_url,
        f"Keep conversations and cached answers in this Redis. Default: ${REDIS_VARIABLE}, or memory.",
    )
    session_ttl: int = option(86400, integer(1), "Seconds that a conversation lasts after its latest turn.")
    session_max_tokens: int | None = option(
        None, integer(2), "Tokens in a conversation's window, reply included. Default: the context."
    )
    session_max_turns: int | None = option(
        None, integer(1), "Turns in a conversation's window, the new one included. Default: no limit."
    )
    session_memory_mb: int = option(
        256, integer(1), "MiB for conversations without Redis. The longest idle are forgotten first."
    )


def read_chat_settings(repository: Path) -> ChatSettings:
    path = repository / CHAT_SETTINGS_FILE
    try:
        return ChatSettings.from_dict(json_object("the file", path.read_bytes()))
    except FileNotFoundError:
        return ChatSettings()
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot use {path}: {error}") from None
