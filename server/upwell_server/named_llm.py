"""The `llm` model. Under any other name it is a whole LLM, which also chats and describes itself."""

import functools
from typing import Any

import msgspec

from upwell_engine.errors import EngineError, InvalidArgument, Unavailable
from upwell_server.chat.model import ChatModel
from upwell_server.chat.scopes import ScopedStore
from upwell_server.engine_process import protocol
from upwell_server.triton.models import GeneratingModel
from upwell_server.triton.packaged import QUESTION, named_llm_config
from upwell_server.triton.responder import FINAL
from upwell_server.triton.tensors import Inputs, error_response, response, strings
from upwell_server.triton.vllm_contract import VllmModel

INFO_SECONDS = 3
"""Less than the gateway waits, so that it can tell a silent engine from a silent Triton."""
DECODE_SECONDS = 120
CHAT_INPUTS = ("messages", "tools", "session_id", "session_action")


class Question(msgspec.Struct, forbid_unknown_fields=True):
    """With nothing to decode, it asks what `llm_info` says."""

    decode: list[list[int]] | None = None
    skip_special_tokens: bool = True


class LlmModel(ChatModel, VllmModel):
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        """Adds the tensors that a renamed copy's config.pbtxt lacks, as NVIDIA's backend does."""
        given = config.as_dict()
        if given["name"] == "llm":
            return config
        from google.protobuf.json_format import MessageToDict

        whole = MessageToDict(named_llm_config(), preserving_proto_field_name=True)
        for kind, add in (("input", config.add_input), ("output", config.add_output)):
            names = {each["name"] for each in given[kind]}
            for tensor in whole[kind]:
                if tensor["name"] not in names:
                    add(tensor | {"dims": [int(size) for size in tensor["dims"]]})
        return config

    def check_config(self) -> None:
        GeneratingModel.check_config(self)
        self._chats = any(each["name"] in CHAT_INPUTS for each in self.config["input"])
        if self._chats:
            super().check_config()
            self._store = ScopedStore(self._store, self.name)

    def start(self) -> None:
        (ChatModel if self._chats else VllmModel).start(self)

    def begin(self, inputs: Inputs, sender: Any) -> None:
        if QUESTION in inputs.tensors:
            # As a tenant of its own, so that a crowd of conversations fails no probe.
            self._spawn(QUESTION, sender, functools.partial(self._reply, inputs, sender))
        elif inputs.tensors.keys().isdisjoint(CHAT_INPUTS):
            VllmModel.begin(self, inputs, sender)
        elif inputs.tensors.keys().isdisjoint(("text_input", "input_ids")):
            ChatModel.begin(self, inputs, sender)
        else:
            raise InvalidArgument(f"text_input and input_ids cannot go with any of {', '.join(CHAT_INPUTS)}")

    def _reply(self, inputs: Inputs, sender: Any) -> None:
        """Not through the responder, which would count a failed probe among the requests."""
        try:
            answer = strings([self._answer(_read_question(inputs))])
            reply = response({"text_output": answer}, inputs.requested_outputs)
        except EngineError as error:
            reply = error_response(error)
        sender.send(reply, FINAL)

    def _answer(self, question: Question) -> str | bytes:
        if question.decode is not None:
            asked = protocol.Decode(
                sequences=question.decode, skip_special_tokens=question.skip_special_tokens
            )
            return msgspec.json.encode(self.link.ask(asked, DECODE_SECONDS))
        if stuck := self.heartbeat.stuck_models():
            raise Unavailable(f"the process of the model {stuck[0]} is stuck")
        # A probe must fail at once while the engine is down.
        return str(self.link.ask(protocol.Describe(), INFO_SECONDS if self.link.connected else 0))


def _read_question(inputs: Inputs) -> Question:
    try:
        return msgspec.json.decode(inputs.scalar(QUESTION), type=Question)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"{QUESTION} must be {{}}, or hold token ids to decode: {error}") from None
