"""A bound on the memory that one answer can take."""

from dataclasses import replace

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import refusal
from upwell_engine.request import SamplingParams


def within_answer_limit(
    params: SamplingParams, prompt_tokens: int, echo: bool, max_answer_tokens: int
) -> SamplingParams:
    """Like the context's end, the limit stops a choice with `length`.

    With `echo` each choice repeats the prompt. Its logprobs are sent once.

    Triton keeps every response that its client has not read, and tells the model nothing of it. So the only
    bound on what a stalled reader costs is the size of its answer.
    """
    copies = params.n * echo + (0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs)
    if (repeated := copies * prompt_tokens) > max_answer_tokens:
        raise InvalidArgument(
            f"the prompt's logprobs, and its echo in each choice, come to {repeated} tokens, "
            f"but the limit is {max_answer_tokens} (max_answer_tokens); "
            "lower n or prompt_logprobs, or set exclude_input_in_output"
        )
    most = max(1, (max_answer_tokens - repeated) // (params.n * (1 + (params.logprobs or 0))))
    if params.min_tokens > most:
        expected = f"at most {most} with this n and logprobs (max_answer_tokens is {max_answer_tokens})"
        raise refusal("min_tokens", expected, params.min_tokens)
    if params.max_tokens is None or params.max_tokens > most:
        return replace(params, max_tokens=most)
    return params
