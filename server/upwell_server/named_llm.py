"""The `llm` model. Under any other name it is a whole LLM, which also chats and describes itself."""

import functools
from typing import Any

import msgspec

from upwell_engine.errors import InvalidArgument, Unavailable
from upwell_server.chat.model import ChatModel
from upwell_server.chat.scopes import ScopedStore
from upwell_server.engine_process import protocol
from upwell_server.triton.models import GeneratingModel
from upwell_server.triton.packaged import QUESTION, named_llm_config
from upwell_server.triton.responder import FINAL
from upwell_server.triton.tensors import Inputs, response, strings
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
            self._spawn(None, sender, functools.partial(self._answer, _read_question(inputs), inputs, sender))
        elif inputs.tensors.keys().isdisjoint(CHAT_INPUTS):
            VllmModel.begin(self, inputs, sender)
        elif inputs.tensors.keys().isdisjoint(("text_input", "input_ids")):
            ChatModel.begin(self, inputs, sender)
        else:
            raise InvalidArgument(f"text_input and input_ids cannot go with any of {', '.join(CHAT_INPUTS)}")

    def _answer(self, question: Question, inputs: Inputs, sender: Any) -> None:
        if question.decode is not None:
            asked = protocol.Decode(
                sequences=question.decode, skip_special_tokens=question.skip_special_tokens
            )
            answer = msgspec.json.encode(self.link.ask(asked, DECODE_SECONDS))
        elif stuck := self.heartbeat.stuck_models():
            raise Unavailable(f"the process of the model {stuck[0]} is stuck")
        else:
            # A probe must fail at once while the engine is down.
            answer = self.link.ask(protocol.Describe(), INFO_SECONDS if self.link.connected else 0)
        sender.send(response({"text_output": strings([answer])}, inputs.requested_outputs), FINAL)


def _read_question(inputs: Inputs) -> Question:
    try:
        return msgspec.json.decode(inputs.scalar(QUESTION), type=Question)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"{QUESTION} must be {{}}, or hold token ids to decode: {error}") from None
