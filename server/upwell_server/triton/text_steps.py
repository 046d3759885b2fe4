"""The ensemble's `preprocessing` and `postprocessing` steps: text to ids, and ids to text."""

import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from upwell_engine.errors import InvalidArgument, LoadError, from_code
from upwell_engine.options import integer
from upwell_engine.text.stream import TextStream
from upwell_engine.text.tokenizer import MAX_BYTES_PER_TOKEN, Tokenizer
from upwell_server.engine_process import protocol
from upwell_server.triton.metrics import OUTCOMES
from upwell_server.triton.models import ImmediateModel
from upwell_server.triton.settings_file import count_instances
from upwell_server.triton.stream_state import StreamState
from upwell_server.triton.tensors import Inputs, Outputs, decode_text, padded, strings

POLL_SECONDS = 0.2
MAX_STREAMS = 16_384


class TextStep(ImmediateModel):
    def start(self) -> None:
        self.tokenizer = Tokenizer.from_json(self.link.ask(protocol.GetTokenizer(), timeout=120))


class Preprocessing(TextStep):
    def answer(self, inputs: Inputs, request: Any) -> Outputs:
        try:
            rows = [self._encode(value) for value in inputs.tensors["QUERY"].flat]
        except InvalidArgument as error:
            # The request ends here, so `generation` will not count it.
            self.link.post(protocol.Finished(OUTCOMES[error.code]), urgent=False)
            raise
        return {
            "INPUT_ID": padded(rows, -1, np.int32),
            "REQUEST_INPUT_LEN": np.array([[len(row)] for row in rows], np.int32),
            "POSTPROCESS": np.ones((len(rows), 1), bool),
        }

    def _encode(self, value: bytes) -> list[int]:
        context = self.link.info.max_model_len
        text = decode_text("text_input", value)
        if len(value) > MAX_BYTES_PER_TOKEN * context or self.tokenizer.is_far_too_long(text, context):
            raise InvalidArgument(
                f"text_input has {len(value)} bytes, too many for max_model_len ({context})"
            )
        if not value or not (ids := self.tokenizer.encode(text)):
            raise InvalidArgument("text_input must not be empty")
        if len(ids) > context:
            # Refused now, so that the rows after it are not read in vain.
            raise InvalidArgument(
                f"text_input has {len(ids)} tokens, but the limit is {context} (max_model_len)"
            )
        return ids


@dataclass
class OpenStream:
    next_poll: float
    sequences: dict[tuple[str, int], TextStream] = field(default_factory=dict)


class Postprocessing(TextStep):
    """Keeps each open sequence's decoder, because a character or a stop word can span responses."""

    def __init__(self) -> None:
        self._streams: dict[str, OpenStream] = {}

    def check_config(self) -> None:
        instances = count_instances(self.config["instance_group"])
        if instances > 1:
            raise LoadError(
                f"{self.name} must have one instance, not {instances}: more would reorder the text"
            )
        if "dynamic_batching" in self.config:
            raise LoadError(
                f"{self.name} must not use dynamic_batching: it would hide cancels from the engine"
            )

    def answer(self, inputs: Inputs, request: Any) -> Outputs:
        texts = []
        tokens, lengths = inputs.tensors["TOKENS_BATCH"], inputs.tensors["SEQUENCE_LENGTH"]
        if lengths.shape != tokens.shape[:2] or not lengths.size:
            raise InvalidArgument("SEQUENCE_LENGTH must hold one length for each sequence of TOKENS_BATCH")
        for row in range(len(tokens)):
            state = _read_state(inputs.scalar("STREAM_STATE", row))
            stream = self._follow(state, request)
            for index, (ids, length) in enumerate(
                zip(tokens[row].tolist(), lengths[row].tolist(), strict=True)
            ):
                kept = self._check(ids[: integer(0, len(ids))("SEQUENCE_LENGTH", length)])
                texts.append(
                    self._decode(kept, state, stream, index) if state else self.tokenizer.decode(kept, True)
                )
        # Flat, with no batch dimension, as TensorRT-LLM's clients expect.
        return {"OUTPUT": strings(texts)}

    def _follow(self, state: StreamState | None, request: Any) -> OpenStream:
        now = time.monotonic()
        stream = OpenStream(now + POLL_SECONDS)
        if state is None:
            return stream
        stream = self._streams.pop(state.stream, stream)
        if state.error:
            raise from_code(*state.error)
        if not state.last and (state.unfinished or stream.sequences):
            self._streams[state.stream] = stream
            if len(self._streams) > MAX_STREAMS:
                # The longest silent, whose end must have been lost.
                del self._streams[next(iter(self._streams))]
        # Triton tells a running step nothing of a cancel, but marks the requests to later steps.
        if state.unfinished and now >= stream.next_poll:
            stream.next_poll = now + POLL_SECONDS
            if request.is_cancelled():
                self.link.post(protocol.Cancel(state.request))
        return stream

    def _check(self, ids: list[int]) -> list[int]:
        for id in (min(ids, default=0), max(ids, default=0)):
            integer(0, self.link.info.vocab_size - 1)("an id in TOKENS_BATCH", id)
        return ids

    def _decode(self, ids: list[int], state: StreamState, stream: OpenStream, index: int) -> str:
        key = state.request, state.sequence + index
        decoder = stream.sequences.pop(key, None) or TextStream(
            self.tokenizer, state.stop, state.include_stop, state.skip_special_tokens
        )
        prompt, new = ids[: state.prompt_tokens], ids[state.prompt_tokens :]
        text = self.tokenizer.decode(prompt, state.skip_special_tokens) if prompt else ""
        text += "".join(decoder.push(id, at >= state.stop_after) for at, id in enumerate(new))
        if not state.unfinished:
            return text + decoder.flush()
        stream.sequences[key] = decoder
        return text


def _read_state(spelled: str | None) -> StreamState | None:
    try:
        return None if spelled is None else msgspec.json.decode(spelled, type=StreamState)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"STREAM_STATE must be the generation model's stream_state: {error}") from None
