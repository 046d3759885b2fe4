"""The tensors of NVIDIA's vLLM backend, with Upwell's additions."""

import dataclasses
from typing import Any

import msgspec
import numpy as np

from upwell_engine.errors import InvalidArgument
from upwell_engine.messages import Logprobs
from upwell_engine.sampling_params import SamplingParams
from upwell_server.triton.calls import Call, Generation
from upwell_server.triton.models import GeneratingModel
from upwell_server.triton.tensors import Inputs, Outputs, finite, json_object, strings

FLAGGED_OUTPUTS = (
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
    "token_ids",
)


class VllmModel(GeneratingModel):
    def read(self, inputs: Inputs) -> Call:
        params = SamplingParams.from_dict(given_params(inputs))
        return VllmCall(inputs, _read_prompt(inputs), params, echo=_read_echo(inputs))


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


def _read_echo(inputs: Inputs) -> bool:
    stream, exclude = inputs.scalar("stream"), inputs.scalar("exclude_input_in_output")
    if stream and exclude is False:
        raise InvalidArgument("exclude_input_in_output must be true when stream is true")
    return not (stream or exclude)


class VllmCall(Call):
    def __init__(
        self, inputs: Inputs, prompt: str | list[int], params: SamplingParams, *, echo: bool
    ) -> None:
        self._flagged = {name for name in FLAGGED_OUTPUTS if inputs.scalar(f"return_{name}")}
        self._has_logprobs = params.logprobs is not None
        if "cumulative_logprob" in self._flagged and not self._has_logprobs:
            # vLLM answers NaN here, which is not JSON.
            params = dataclasses.replace(params, logprobs=0)
        super().__init__(
            inputs, [Generation(prompt, params, echo=echo)], stream=bool(inputs.scalar("stream"))
        )

    def render(self) -> list[Outputs]:
        (generation,) = self.generations
        choices, flagged = generation.choices, self._flagged
        prefix = generation.prompt_text if generation.echo else ""
        outputs = {"text_output": strings(prefix + choice.text for choice in choices)}
        if "finish_reason" in flagged:
            outputs["finish_reason"] = strings(str(choice.finish_reason) for choice in choices)
        if "cumulative_logprob" in flagged:
            outputs["cumulative_logprob"] = np.array(
                [finite(c.cumulative_logprob) for c in choices], np.float32
            )
        if "logprobs" in flagged:
            outputs["logprobs"] = strings(
                _spell(c.logprobs) if self._has_logprobs else "null" for c in choices
            )
        if "num_input_tokens" in flagged:
            outputs["num_input_tokens"] = np.array([generation.prompt_tokens], np.uint32)
        if "num_output_tokens" in flagged:
            outputs["num_output_tokens"] = np.array([len(choice.token_ids) for choice in choices], np.uint32)
        if "token_ids" in flagged:
            outputs["token_ids"] = np.array([id for choice in choices for id in choice.token_ids], np.int32)
        if generation.prompt_logprobs is not None:
            outputs["prompt_logprobs"] = strings([_spell(generation.prompt_logprobs)])
            generation.prompt_logprobs = None
        if generation.params.num_beams > 1 and generation.done:
            outputs["beam_score"] = np.array([finite(choice.score) for choice in choices], np.float32)
        for choice in choices:
            choice.mark_sent()
        return [outputs]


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
