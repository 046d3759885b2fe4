"""Finds an LLM or an adapter on a Triton server, by the name that a user has for it."""

from contextlib import suppress
from typing import Any, NamedTuple

from upwell_client import Unavailable, UnknownModel, UpwellError
from upwell_server.llm_client import LlmClient, named_llms
from upwell_server.model_client import ModelClient


class Llm(NamedTuple):
    model: str | None
    """The Triton model, or None for `llm` and `chat`."""
    adapter: str | None
    info: dict[str, Any]


async def find_llm(client: ModelClient, name: str | None, timeout: float) -> Llm:
    """`name` is a served name, an adapter's or a Triton model's. None is the first LLM."""
    known: list[str] = []
    failure: UpwellError | None = None
    for model in [None, *await named_llms(client, timeout)] if name else [None]:
        try:
            info = await LlmClient(client, model).info(timeout=timeout)
        except (UnknownModel, Unavailable) as error:
            if name is None:
                raise
            # One that is restarting must not hide the others. A server need not have `llm` at all.
            failure = error if isinstance(error, Unavailable) else failure
            continue
        if name in (None, info["model"], model):
            return Llm(model, None, info)
        if name in info.get("adapters", ()):
            return Llm(model, name, info)
        known += [info["model"], *info.get("adapters", ())]
    served = ", ".join(dict.fromkeys(known)) or "none"
    raise failure or UnknownModel(f"the server has no LLM or adapter called {name!r}; it has {served}")


async def llm_names(client: ModelClient, timeout: float) -> set[str]:
    """Of the LLMs that have a Triton model of their own and answer now, and of their adapters."""
    names: set[str] = set()
    for model in await named_llms(client, timeout):
        with suppress(UnknownModel, Unavailable):
            info = await LlmClient(client, model).info(timeout=timeout)
            names |= {info["model"], *info.get("adapters", ())}
    return names
