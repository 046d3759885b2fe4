"""The `generation` step: ids to ids, with the sampling tensors of NVIDIA's TensorRT-LLM ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from upwell_engine.errors import EngineError, InvalidArgument
from upwell_engine.options import integer, json_object, refusal
from upwell_engine.request import MAX_CHOICES, NEUTRAL_SAMPLING, Completion, Request, SamplingParams, new_id
from upwell_engine.runtime.status import EngineInfo
from upwell_server.triton.calls import Call
from upwell_server.triton.models import GeneratingModel
from upwell_server.triton.stream_state import StreamState
from upwell_server.triton.tensors import Inputs, Outputs, finite, padded, strings

SPELLINGS = {
    "max_tokens": ["max_tokens"],
    "min_tokens": ["min_tokens", "min_length"],
    "seed": ["seed", "random_seed"],
    "repetition_penalty": ["repetition_penalty"],
    "presence_penalty": ["presence_penalty"],
    "frequency_penalty": ["frequency_penalty"],
    "length_penalty": ["length_penalty"],
}


class GenerationModel(GeneratingModel):
    RESPONSE_SECONDS = 2 * GeneratingModel.RESPONSE_SECONDS
    """Each response also passes through postprocessing."""

    def begin(self, inputs: Inputs, sender: Any) -> None:
        info = self.link.info
        rows = range(len(inputs.tensors["input_ids"]))
        given = [(_read_prompt(inputs, row), _read_params(inputs, row, info)) for row in rows]
        call = GenerationCall(inputs, given, info.eos_token_ids, one_response=not self.decoupled)
        self.responder.serve(sender, call)


def _read_prompt(inputs: Inputs, row: int) -> list[int]:
    ids, length = inputs.tensors["input_ids"][row], inputs.scalar("input_lengths", row)
    if length is not None:
        integer(1, len(ids))("input_lengths", length)
    return ids[:length].tolist()


def _read_params(inputs: Inputs, row: int, info: EngineInfo) -> SamplingParams:
    def given(name: str) -> Any:
        return inputs.scalar(name, row)

    def count(name: str, default: int) -> int:
        return default if given(name) is None else integer(1, MAX_CHOICES)(name, given(name))

    values: dict[str, Any] = {}
    for name, spellings in SPELLINGS.items():
        found = [value for value in map(given, spellings) if value is not None]
        if found[1:] and found[0] != found[1]:
            raise InvalidArgument(f"{' and '.join(spellings)} are one setting, and must not differ")
        if found:
            values[name] = found[0]

    spelled = given("sampling_parameters")
    overrides = json_object("sampling_parameters", spelled) if spelled else {}

    # As in TensorRT-LLM, zero means unset, and decoding is greedy unless one of the two is set.
    top_k, top_p = given("top_k"), given("top_p")
    values |= {"top_k": top_k or None, "top_p": None if top_p is None or top_p <= 0 else top_p}
    values["temperature"] = given("temperature")
    if not any((values | overrides)[name] for name in ("top_k", "top_p")):
        SamplingParams(temperature=values["temperature"])  # Unused, but a wrong one is still refused.
        values["temperature"] = 0

    beams = values["num_beams"] = count("beam_width", 1)
    values["n"] = count("num_return_sequences", beams)
    if 1 < beams < values["n"]:
        raise refusal("num_return_sequences", f"at most beam_width ({beams})", values["n"])

    # An end_id replaces the checkpoint's. Benchmarks send one outside the vocabulary to mean none.
    if (end_id := given("end_id")) is not None and end_id not in info.eos_token_ids:
        values |= {"ignore_eos": True, "stop_token_ids": [end_id] if 0 <= end_id < info.vocab_size else []}
    values["stop"] = [word for word in inputs.texts("stop_words", row) if word]
    values["bad_words"] = [word for word in inputs.texts("bad_words", row) if word]
    values["include_stop_str_in_output"] = True
    values |= overrides
    if given("return_log_probs"):
        values["logprobs"] = 0
    # TensorRT-LLM's clients expect its defaults, not the checkpoint's.
    return SamplingParams.from_dict(values).with_defaults(NEUTRAL_SAMPLING)


class GenerationCall(Call):
    """Whole answers hold every sequence of a row; a stream has a response for each sequence."""

    def __init__(
        self,
        inputs: Inputs,
        rows: list[tuple[list[int], SamplingParams]],
        eos_ids: Sequence[int],
        *,
        one_response: bool,
    ) -> None:
        stream = _shared_flag(inputs, "stream")
        echo = not (stream or _shared_flag(inputs, "exclude_input_in_output"))
        if len(rows) > 1:
            # As a tenant of its own, a batch shares the slots with other callers and cannot hold them all.
            own: dict[str, Any] = {"tenant": new_id(), "global_priority": True}
            rows = [(prompt, params if params.tenant else replace(params, **own)) for prompt, params in rows]
        super().__init__(inputs, [Request(new_id(), *row, echo) for row in rows], stream=stream)
        self._echoed = [prompt if echo else [] for prompt, _ in rows]
        self._eos_ids, self._one_response = eos_ids, one_response
        self._log_probs = _shared_flag(inputs, "return_log_probs")
        self._count_input = _shared_flag(inputs, "return_num_input_tokens")
        self._count_output = _shared_flag(inputs, "return_num_output_tokens")
        self._postprocess = _shared_flag(inputs, "postprocess")
        if one_response and len({params.n for _, params in rows}) > 1:
            raise InvalidArgument("every row of a unary batch must ask for the same number of sequences")

    def render(self) -> list[Outputs]:
        if self._one_response:
            return [self._outputs(list(range(len(self.submissions))), None, last=True)]
        parts: list[tuple[int, int | None]] = []
        for row, submission in enumerate(self.submissions):
            if self.stream and submission.params.num_beams == 1:
                parts += [(row, index) for index in sorted(submission.changed)]
            elif submission.result.done and submission.changed:
                parts.append((row, None))
        return [
            self._outputs([row], index, last=self.done and (row, index) == parts[-1]) for row, index in parts
        ]

    def render_error(self, error: EngineError) -> Outputs | None:
        # Before 26.02, Triton never releases an ensemble request that fails while another of its steps
        # runs, and then cannot unload. So postprocessing raises the error, after the text before it.
        if not (self._postprocess and self.responded):
            return None
        state = StreamState(stream=self.submissions[0].id, last=True, error=(error.code, str(error)))
        return {
            "output_ids": np.full((1, 1, 1), -1, np.int32),
            "sequence_length": np.zeros((1, 1), np.int32),
            "stream_state": strings([msgspec.json.encode(state)]).reshape(1, 1),
        }

    def _outputs(self, rows: list[int], index: int | None, *, last: bool) -> Outputs:
        submissions = [self.submissions[row] for row in rows]
        table = [
            list(map(each.take, range(each.params.n) if index is None else [index])) for each in submissions
        ]
        pairs = [(row, choice) for row, choices in zip(rows, table, strict=True) for choice in choices]
        kept = [self._without_end(self.submissions[row].params, choice) for row, choice in pairs]
        ids = [self._echoed[row] + new for (row, _), new in zip(pairs, kept, strict=True)]
        outputs = {
            "output_ids": padded(ids, -1, np.int32).reshape(len(rows), len(table[0]), -1),
            "sequence_length": _by_row(rows, [len(each) for each in ids]),
        }
        if self._log_probs:
            chosen = [
                [finite(position[0].logprob) for position in (choice.logprobs or [])[: len(new)]]
                for (_, choice), new in zip(pairs, kept, strict=True)
            ]
            outputs["output_log_probs"] = padded(chosen, 0, np.float32).reshape(len(rows), len(table[0]), -1)
            outputs["cum_log_probs"] = _by_row(
                rows, [finite(c.cumulative_logprob) for _, c in pairs], np.float32
            )
        if self._count_input:
            outputs["num_input_tokens"] = _by_row(
                rows, [each.result.num_prompt_tokens for each in submissions]
            )
        if self._count_output:
            outputs["num_output_tokens"] = _by_row(
                rows, [sum(len(c.token_ids) for c in row) for row in table]
            )
        if len(self.submissions) > 1:
            outputs["batch_index"] = _by_row(rows, rows)
        if index is not None and submissions[0].params.n > 1:
            outputs["sequence_index"] = _by_row(rows, [index])
        if self._postprocess:
            states = (self._state(row, index, each[0], last) for row, each in zip(rows, table, strict=True))
            outputs["stream_state"] = strings(map(msgspec.json.encode, states)).reshape(-1, 1)
        return outputs

    def _without_end(self, params: SamplingParams, choice: Completion) -> list[int]:
        """TensorRT-LLM leaves out the token that ends a sequence."""
        ids = choice.token_ids
        if choice.finish_reason != "stop" or not ids:
            return ids
        ends = ids[-1] in params.stop_token_ids or (ids[-1] in self._eos_ids and not params.ignore_eos)
        return ids[:-1] if ends else ids

    def _state(self, row: int, index: int | None, choice: Completion, last: bool) -> StreamState:
        submission = self.submissions[row]
        params = submission.params
        sent_before = submission.lengths[index or 0] - len(choice.token_ids)
        return StreamState(
            stream=self.submissions[0].id,
            request=submission.id,
            sequence=index or 0,
            unfinished=index is not None and choice.finish_reason is None,
            last=last,
            prompt_tokens=len(self._echoed[row]),
            stop=tuple(params.stop),
            stop_after=max(0, params.min_tokens - 1 - sent_before),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )


def _shared_flag(inputs: Inputs, name: str) -> bool:
    flags = inputs.tensors.get(name)
    if flags is not None and flags.any() != flags.all():
        raise InvalidArgument(f"{name} must be the same in every row of a batch")
    return bool(inputs.scalar(name))


def _by_row(rows: list[int], values: Sequence[Any], dtype: type = np.int32) -> np.ndarray:
    return np.array(values, dtype).reshape(len(rows), -1)
