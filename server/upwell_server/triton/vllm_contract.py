"""The tensors of NVIDIA's vLLM backend, with Upwell's additions."""

import dataclasses
from typing import Any, NamedTuple

import msgspec
import numpy as np

from upwell_engine.chat.messages import Chat
from upwell_engine.errors import InvalidArgument
from upwell_engine.images import Image, read_images
from upwell_engine.options import boolean, json_object
from upwell_engine.request import Completion, Logprobs, Prompt, Request, SamplingParams, new_id
from upwell_server.triton.calls import Call
from upwell_server.triton.models import GeneratingModel
from upwell_server.triton.tensors import Inputs, Outputs, finite, strings

FLAGGED_OUTPUTS = (
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
    "token_ids",
)


class VllmModel(GeneratingModel):
    def begin(self, inputs: Inputs, sender: Any) -> None:
        given = given_params(inputs)
        wire, params = WireOptions.take(given), SamplingParams.from_dict(given)
        self.responder.serve(
            sender, VllmCall(inputs, _read_prompt(inputs), params, wire, echo=read_echo(inputs))
        )


class WireOptions(NamedTuple):
    """They travel among the sampling parameters, so that they need nothing of a config.pbtxt."""

    tokenize_only: bool
    inline_outputs: bool
    """Triton drops an output that config.pbtxt does not declare. This sends those as a last text, in JSON."""

    @classmethod
    def take(cls, given: dict[str, Any]) -> "WireOptions":
        return cls(*(boolean(name, given.pop(name, None) or False) for name in cls._fields))


def given_params(inputs: Inputs) -> dict[str, Any]:
    """The tensor replaces the request parameters. NVIDIA's sample client sends both."""
    given = inputs.scalar("sampling_parameters")
    values = json_object("sampling_parameters", given) if given else inputs.parameters()
    # Triton's OpenAI frontend sends a boolean with every chat request. vLLM reads true as 1.
    if isinstance(wanted := values.get("logprobs"), bool):
        values["logprobs"] = 1 if wanted else None
    # The name until Triton 25.10.
    if "guided_decoding" in values and "structured_outputs" not in values:
        values["structured_outputs"] = values.pop("guided_decoding")
    return values


def _read_prompt(inputs: Inputs) -> str | list[int]:
    text, ids = inputs.scalar("text_input"), inputs.tensors.get("input_ids")
    if (text is None) == (ids is None):
        raise InvalidArgument("a request must have exactly one of text_input and input_ids")
    prompt = text if ids is None else ids.tolist()
    if not prompt:
        raise InvalidArgument(f"{'text_input' if ids is None else 'input_ids'} must not be empty")
    return prompt


def given_images(inputs: Inputs) -> list[Image]:
    return read_images("image", inputs.tensors["image"].tolist()) if "image" in inputs.tensors else []


def read_echo(inputs: Inputs, default: bool = True) -> bool:
    stream, exclude = inputs.scalar("stream"), inputs.scalar("exclude_input_in_output")
    if stream and exclude is False:
        raise InvalidArgument("exclude_input_in_output must be true when stream is true")
    return default and not stream if exclude is None else not exclude


class VllmCall(Call):
    def __init__(
        self, inputs: Inputs, prompt: Prompt, params: SamplingParams, wire: WireOptions, *, echo: bool
    ) -> None:
        self._declared = {each["name"] for each in inputs.config["output"]} if wire.inline_outputs else None
        self._flagged = {name for name in FLAGGED_OUTPUTS if inputs.scalar(f"return_{name}")}
        self._has_logprobs = params.logprobs is not None
        if "cumulative_logprob" in self._flagged and not self._has_logprobs:
            # vLLM answers NaN here, which is not JSON.
            params = dataclasses.replace(params, logprobs=0)
        images = () if isinstance(prompt, Chat) else given_images(inputs)
        request = Request(new_id(), prompt, params, echo, wire.tokenize_only, images=images)
        super().__init__(inputs, [request], stream=bool(inputs.scalar("stream")))

    def render(self) -> list[Outputs]:
        (submission,) = self.submissions
        outputs = self.outputs([submission.take(index) for index in range(submission.params.n)])
        if self._declared and (names := outputs.keys() - self._declared):
            lists = {
                name: [each.decode() if isinstance(each, bytes) else each for each in outputs[name].tolist()]
                for name in names
            }
            outputs["text_output"] = np.append(outputs["text_output"], strings([msgspec.json.encode(lists)]))
        return [outputs]

    def outputs(self, choices: list[Completion]) -> Outputs:
        (submission,) = self.submissions
        result, flagged = submission.result, self._flagged
        prefix = submission.prompt_text if submission.request.echo else ""
        outputs = {"text_output": strings(prefix + choice.text for choice in choices)}
        if "finish_reason" in flagged:
            outputs["finish_reason"] = strings(str(choice.finish_reason) for choice in choices)
            if any(choice.stop_reason for choice in choices):
                outputs["stop_reason"] = strings(choice.stop_reason or "" for choice in choices)
        if "cumulative_logprob" in flagged:
            outputs["cumulative_logprob"] = np.array(
                [finite(c.cumulative_logprob) for c in choices], np.float32
            )
        if "logprobs" in flagged:
            outputs["logprobs"] = strings(
                _spell(c.logprobs or []) if self._has_logprobs else "null" for c in choices
            )
        if "num_input_tokens" in flagged:
            outputs["num_input_tokens"] = np.array([result.num_prompt_tokens], np.uint32)
            if result.num_cached_tokens and not self.responded:
                outputs["num_cached_tokens"] = np.array([result.num_cached_tokens], np.uint32)
        if "num_output_tokens" in flagged:
            outputs["num_output_tokens"] = np.array([len(choice.token_ids) for choice in choices], np.uint32)
        if "token_ids" in flagged:
            outputs["token_ids"] = np.array([id for choice in choices for id in choice.token_ids], np.int32)
        if result.prompt_logprobs is not None:
            outputs["prompt_logprobs"] = strings([_spell(result.prompt_logprobs)])
            result.prompt_logprobs = None
        if submission.params.num_beams > 1 and result.done:
            outputs["beam_score"] = np.array([finite(choice.score) for choice in choices], np.float32)
        return outputs


def _spell(positions: list[Logprobs] | list[Logprobs | None]) -> bytes:
    return msgspec.json.encode([position and _by_token(position) for position in positions])


def _by_token(position: Logprobs) -> dict[int, dict[str, Any]]:
    return {
        item.token_id: {
            "logprob": finite(item.logprob),
            "rank": item.rank,
            "decoded_token": item.decoded_token,
            "bytes": list(item.token_bytes),
        }
        for item in position
    }
