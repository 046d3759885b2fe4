"""Which of transformers' causal architectures Upwell runs, by which path, and whether it gets them right.

Each is shrunk to a tiny random checkpoint and served by the real engine, several prompts at once and in
chunks. Its prompt and decode logprobs are compared with transformers'. Exits with 1 if any is wrong, or if
fewer than 80% match.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import LoadError
from upwell_engine.models.wrapped.config import one_line, quietly
from upwell_engine.models.wrapped.model import SAME_TOKENS

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from benchmarks.toys import VOCABULARY, write_toy  # noqa: E402

PAGE = ROOT / "docs/guides/supported-models.md"
SECTION = re.compile(r"(<!-- census -->\n).*(<!-- /census -->)", re.DOTALL)
LENGTHS, TOKEN_BUDGET, TOLERANCE, BAR = (1, 16, 75), 37, 2e-3, 0.8
SCORED = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=3, prompt_logprobs=3)
PATHS = {"native": "Native", "transformers": "transformers, on pages", "transformers-cache": "Own cache"}


@dataclass
class Outcome:
    verdict: str
    """match, refused, wrong, or no toy."""
    detail: str = ""
    path: str = ""
    same_tokens: bool = False


def survey(model_type: str, toys: Path, **settings: Any) -> Outcome:
    folder, generator = toys / model_type, torch.Generator().manual_seed(0)
    prompts = [
        torch.randint(3, VOCABULARY - 1, (length,), generator=generator).tolist() for length in LENGTHS
    ]
    try:
        with quietly():
            if not (folder / "tokenizer.json").exists():
                write_toy(model_type, folder)
            reference = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
            )
            _logprobs(reference, prompts[-1])
    except Exception as error:
        shutil.rmtree(folder, ignore_errors=True)
        return Outcome("no toy", one_line(error))
    try:
        with warnings.catch_warnings(action="ignore"):
            limits = {"max_num_batched_tokens": TOKEN_BUDGET, "num_kv_blocks": 32}
            llm = LLM(str(folder), device="cpu", kv_cache_dtype="float32", **limits, **settings)
        return _judge(llm, reference, prompts)
    except LoadError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("wrong", f"it fails with {one_line(error)}")


def _judge(llm: LLM, reference: Any, prompts: list[list[int]]) -> Outcome:
    info, results = llm._engine.info, llm.generate(prompts, SCORED, use_tqdm=False)
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        with quietly():
            expected = _logprobs(reference, prompt + result.outputs[0].token_ids)
        for row, position in zip(expected[:-1], _positions(result), strict=True):
            errors += [abs(entry.logprob - row[entry.token_id].item()) for entry in position]
    if not (error := torch.tensor(errors).max().item()) <= TOLERANCE:
        return Outcome("wrong", f"a logprob is off by {error:.2g}", info.path)
    promised = not any(SAME_TOKENS in line for line in info.warnings)
    if promised and _positions(llm.generate(prompts[-1:], SCORED, use_tqdm=False)[0]) != _positions(
        results[-1]
    ):
        return Outcome("wrong", "its logprobs alone are not those in a batch", info.path)
    return Outcome("match", " ".join([f"within {error:.0e}.", *info.warnings]), info.path, promised)


def _positions(result: Any) -> list[Any]:
    return result.prompt_logprobs[1:] + result.outputs[0].logprobs


@torch.no_grad()
def _logprobs(reference: Any, ids: list[int]) -> torch.Tensor:
    logprobs = reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1)
    if logprobs.isnan().any():
        raise ValueError("transformers gives NaN")
    return logprobs


def tabulate(outcomes: dict[str, Outcome]) -> str:
    def names(verdict: str, **traits: Any) -> list[str]:
        wanted = ({"verdict": verdict} | traits).items()
        return [name for name, outcome in sorted(outcomes.items()) if wanted <= asdict(outcome).items()]

    matched, everything = len(names("match")), len(outcomes)
    shrunk = everything - len(names("no toy"))
    rows = {
        PATHS["native"]: names("match", path="native"),
        PATHS["transformers"]: names("match", path="transformers", same_tokens=True),
        "The same, but load can change their tokens": names("match", path="transformers", same_tokens=False),
        PATHS["transformers-cache"]: names("match", path="transformers-cache"),
        "Refused": names("refused"),
        "Wrong": names("wrong"),
        "Not tried: no toy that transformers can run": names("no toy"),
    }
    return "\n".join(
        [
            f"Of the {everything} causal architectures in transformers {transformers.__version__}, "
            f"{matched} match ({matched / everything:.0%}). That is {matched / max(1, shrunk):.0%} of the "
            f"{shrunk} that shrink to a toy which transformers itself can run.\n",
            "| Result | Count | `model_type` |\n|---|---|---|",
            *(
                f"| {row} | {len(listed)} | {', '.join(f'`{each}`' for each in listed)} |"
                for row, listed in rows.items()
            ),
            "",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="Only these. Default: all.")
    parser.add_argument("--keep", type=Path, help="A folder that keeps the toys and outcomes between runs.")
    parser.add_argument("--failed", action="store_true", help="Only those that did not match in --keep.")
    parser.add_argument("--write", action="store_true", help=f"Put the table in {PAGE.name}.")
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal architecture {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        toys = arguments.keep or Path(scratch)
        toys.mkdir(parents=True, exist_ok=True)
        record = toys / "outcomes.json"
        earlier = json.loads(record.read_text()) if record.exists() else {}
        outcomes = {name: Outcome(**fields) for name, fields in earlier.items()}
        for name in arguments.model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            if arguments.failed and name in outcomes and outcomes[name].verdict == "match":
                continue
            outcomes[name] = outcome = survey(name, toys)
            print(f"{name:28}{outcome.verdict:9}{outcome.path:20}{outcome.detail}", flush=True)
            record.write_text(json.dumps({name: asdict(each) for name, each in outcomes.items()}))
    print(table := tabulate(outcomes))
    if arguments.write:
        if len(outcomes) < len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            parser.error("--write needs the outcome of every architecture")
        PAGE.write_text(SECTION.sub(lambda found: found[1] + table + found[2], PAGE.read_text()))
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    return int("wrong" in verdicts or verdicts.count("match") < BAR * len(verdicts))


if __name__ == "__main__":
    sys.exit(main())
