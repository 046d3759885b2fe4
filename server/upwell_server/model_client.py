"""What the gateway and batch jobs ask of a Triton server, in the engine's terms."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import Any, Literal

import msgspec
import numpy as np

from upwell_client import Completion, UnknownModel
from upwell_client.exported import takes_token_ids
from upwell_client.generation import session_inputs
from upwell_client.watched import WatchedClient
from upwell_engine.chat.messages import Chat, Message, to_json
from upwell_engine.request import Request, SamplingParams
from upwell_server.triton.stream_state import StreamState

SUFFIXES = ("_text", "_pair", "_image")
"""Of the ensembles that `upwell export` writes."""

Task = Literal["embed", "rerank", "classify", "classify_image", "classify_ids"]

# By an ensemble's inputs, and one of its outputs.
_TASKS: dict[tuple[str, str], Task] = {
    ("text", "embedding"): "embed",
    ("document query", "score"): "rerank",
    ("text", "probabilities"): "classify",
    ("image", "probabilities"): "classify_image",
}


def spelled(params: SamplingParams) -> dict[str, Any]:
    """`max_tokens` is always there, as its default differs between `llm` and `chat`."""
    return {"max_tokens": params.max_tokens} | params.to_dict()


def called(model: str | None, names: Iterable[str]) -> list[str]:
    """The exported models that a caller may mean. The suffix may be left out, or the whole name."""
    return [name for name in names if model in (None, name, *map(name.removesuffix, SUFFIXES))]


class ModelClient(WatchedClient):
    async def send(
        self, request: Request, stream: bool = False, session_id: str | None = None
    ) -> AsyncGenerator[Completion, None]:
        given: Any = request.prompt
        calls: tuple[Any, Any] = self.generate, self.stream
        options = spelled(request.params) | {"inline_outputs": True, "tokenize_only": request.tokenize_only}
        if isinstance(chat := request.prompt, Chat):
            calls, given = (self.chat, self.stream_chat), chat.messages
            options |= chat.options() | {"tools": chat.tools, "session_id": session_id}
        else:
            options["images"] = [image.data for image in request.images]
        if stream:
            async with aclosing(calls[1](given, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        else:
            yield await calls[0](given, **options)

    async def tokenize(self, text: str) -> list[int]:
        inputs = {"QUERY": np.array([[text]], object)}
        outputs = await self.infer("preprocessing", inputs, outputs=["INPUT_ID"])
        return list(outputs["INPUT_ID"][0].tolist())

    async def detokenize(self, ids: list[int]) -> str:
        inputs = {
            "TOKENS_BATCH": np.array([[ids]], np.int32),
            "SEQUENCE_LENGTH": np.array([[len(ids)]], np.int32),
        }
        outputs = await self.infer("postprocessing", inputs, outputs=["OUTPUT"])
        return str(outputs["OUTPUT"].item().decode())

    async def spell(self, sequences: list[list[int]]) -> list[str]:
        """The text of sequences of one length, special tokens included. A lone token keeps its space."""
        if not sequences or not sequences[0]:
            return [""] * len(sequences)
        length = len(sequences[0])
        state = StreamState(last=True, skip_special_tokens=False, prompt_tokens=length if length > 1 else 0)
        inputs = {
            "TOKENS_BATCH": np.array([sequences], np.int32),
            "SEQUENCE_LENGTH": np.full((1, len(sequences)), length, np.int32),
            "STREAM_STATE": np.array([[msgspec.json.encode(state)]], object),
        }
        outputs = await self.infer("postprocessing", inputs, outputs=["OUTPUT"])
        return [each.decode() for each in outputs["OUTPUT"].flat]

    async def write_session(self, session_id: str, messages: list[Message], tenant: str | None) -> None:
        inputs = session_inputs(session_id, "write", tenant) | {"messages": to_json(messages)}
        async for _ in self._transport.stream(self._codec.generate("chat", inputs), self._timeout):
            pass

    async def exported_models(self, timeout: float) -> dict[str, Task]:
        """The exported models that the gateway can call."""
        names = await self.models(timeout=timeout)
        stems = tuple(name.rpartition("_")[0] for name in names if name.endswith(SUFFIXES))
        tasks: dict[str, Task] = {}
        for name in names:
            # An ensemble's network is called through the ensemble.
            if name not in stems:
                with suppress(UnknownModel):  # It has been unloaded since.
                    if task := _task(await self.metadata(name, timeout=timeout)):
                        tasks[name] = task
        return tasks


def _task(metadata: dict[str, Any]) -> Task | None:
    inputs = " ".join(sorted(each["name"] for each in metadata["inputs"] if each["name"] != "prompt_name"))
    if metadata["name"].endswith(SUFFIXES):
        for output in metadata["outputs"]:
            if task := _TASKS.get((inputs, output["name"])):
                return task
    return "classify_ids" if takes_token_ids(metadata) else None
