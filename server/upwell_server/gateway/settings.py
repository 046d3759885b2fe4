"""Gateway settings: flags of both `upwell gateway` and `upwell serve`."""

import re
from dataclasses import dataclass
from typing import Any

from upwell_engine.options import Options, boolean, integer, option, refusal, text
from upwell_server.chat.settings import REDIS_VARIABLE, redis_url

DEFAULT_PORT = 9000
LISTENING = "The gateway is listening on"
KEY_VARIABLE = "UPWELL_API_KEY"
ADMIN_KEY_VARIABLE = "UPWELL_ADMIN_KEY"
ADMIN_PREFIX = "/admin/"
CANARY_PATH = f"{ADMIN_PREFIX}canary"
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[\w.-]+)(:\d+)?", re.ASCII)
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")


def _origins(name: str, value: Any) -> str:
    """As a browser spells them, for they are compared as text."""
    origins = [each.rstrip("/") for each in text(name, value).lower().replace(",", " ").split()]
    if not origins or not all(map(_ORIGIN.fullmatch, origins)):
        raise refusal(name, "origins such as https://chat.example.com, separated by commas, or *", value)
    return ",".join(
        port[1] or port[2] if (port := _DEFAULT_PORT.fullmatch(each)) else each for each in origins
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class GatewaySettings(Options):
    api_key_file: str | None = option(
        None, text, f"Require one of the API keys in this file, one a line, or in ${KEY_VARIABLE}."
    )
    cache_ttl: int = option(
        0, integer(0), "Seconds to keep the answers to greedy and seeded requests. Default: no cache."
    )
    cache_memory_mb: int = option(64, integer(1), "MiB for cached answers, in memory or in Redis.")
    redis: str | None = option(
        None,
        redis_url,
        f"Keep cached answers and tasks in the Redis at this URL. Default: ${REDIS_VARIABLE}.",
    )
    cors_origins: str | None = option(
        None, _origins, "Let web pages of these origins, separated by commas, call the gateway. * is any."
    )
    max_body_mb: int = option(4, integer(1, 64), "MiB in a request's body, apart from its images.")
    client_timeout: int = option(
        60,
        integer(1, 86400),
        "Seconds that a client may take to send its headers or its body, or leave an answer unread.",
    )
    global_priority: bool = option(
        False, boolean, "Let a request's priority count against other API keys' requests too."
    )
    log_prompts: bool = option(False, boolean, "Write each prompt to the gateway's log.")
    drain_timeout: int = option(25, integer(0, 86400), "Seconds for open requests to finish after SIGTERM.")
