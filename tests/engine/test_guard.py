import random
import re
from itertools import pairwise

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from tests.support.checkpoints import SMOLLM
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import EngineError, LoadError
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.guard.rules import read_rules
from upwell_engine.guard.scanner import LONGEST_MATCH, MAX_HELD, Scanner
from upwell_engine.guard.screen import Guard, load_guard
from upwell_engine.request import Delta, Request
from upwell_engine.settings import EngineSettings
from upwell_engine.text.tokenizer import Tokenizer

DAYS = "Monday, Tuesday, Wednesday,"


@pytest.fixture
def rules_of(tmp_path):
    def read(content):
        path = tmp_path / "guard.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rules(path)

    return read


def masked(rules, text, cuts=None):
    """`text` with # for each blocked byte, fed a byte at a time or between the given cuts."""
    data, scanner = text.encode(), Scanner(rules)
    cuts = range(len(data) + 1) if cuts is None else [0, *sorted(cuts), len(data)]
    verdicts = b"".join(scanner.feed(data[start:end]) for start, end in pairwise(cuts))
    verdicts += scanner.feed(b"", final=True)
    return bytes(ord("#") if verdict else byte for byte, verdict in zip(data, verdicts, strict=True)).decode()


@pytest.mark.parametrize(
    ("lines", "text", "expected"),
    [
        ("secret", "A Secret, a SECRET. secret", "A ######, a ######. ######"),
        ("cat", "concat cats cat5 _cat_ (cat)", "concat cats cat5 _###_ (###)"),
        ("top secret", "top\n  secret, top", "############, top"),
        ("New\nnew york", "new york, new yorker", "########, ### yorker"),
        ("机密", "这是机密文件", "这是######文件"),
        ("secret", "这是secret吗", "这是######吗"),
        ("café", "CAFÉ cafe\u0301 cafe", "##### ###### cafe"),
        ("don't", "don’t", "#######"),
        ("c++\na.b", "c++17 a.b axb", "###17 ### axb"),
        ("# a comment\n#tag", "a comment #tag", "a comment ####"),
        ("cat  # an animal\nC# code", "cat, C# code", "###, #######"),
        (r"re:\d{3}-\d{4}", "call 555-0199 or 555-01", "call ######## or 555-01"),
        (r"re: sk-\w+", "sk-abc123 SK-abc", "######### SK-abc"),
        (r"re:(?i)sk-\w+", "SK-abc", "######"),
        (r"re:(?<=pin )\d+", "pin 1234, 5678", "pin ####, 5678"),
        (r"re:^Sure", "Sure" + " Sure" * 30, "####" + " Sure" * 30),
    ],
)
def test_what_is_blocked(rules_of, lines, text, expected):
    assert masked(rules_of(lines), text) == expected


def test_any_way_of_cutting_a_text_gives_the_matches_of_the_whole(rules_of):
    sources = [
        r"ab+",
        r"a-\bb",
        r"\bab\b",
        r"a\B",
        r"b(?=aa)",
        r"a(?!b-)",
        r"(a|b)-\1",
        r"a.{2,4}é",
        r"a|ab-a",
    ]
    sources += [r"(?<!b)a+?b", r"é\s*é", r"ab\Z", r"a(?:b|bba)?", r"(?i)AB-ba", r"[ab]{3,}", r"(?m)b$"]
    draw = random.Random(0)
    for _ in range(150):
        chosen = draw.sample(sources, draw.randint(1, 3))
        rules = rules_of("\n".join(f"re:{source}" for source in chosen))
        for _ in range(10):
            text = "".join(draw.choices("aaabbb- é\n", k=draw.randint(0, 90)))
            matches = (re.compile(source).match(text, i) for source in chosen for i in range(len(text)))
            covered = {i for match in matches if match for i in range(*match.span())}
            expected = "".join("#" * len(c.encode()) if i in covered else c for i, c in enumerate(text))
            cuts = draw.choices(range(len(text.encode()) + 1), k=draw.randint(0, 90))
            assert masked(rules, text, cuts) == expected, (chosen, text)


def test_only_what_could_still_match_is_held(rules_of):
    scanner = Scanner(rules_of("top secret\nre:\\d{3}-\\d{4}"))
    assert len(scanner.feed(b"It is the to")) == len("It is the ")
    assert len(scanner.feed(b"p floor, 55")) == len("top floor, ")


def test_holding_is_bounded_and_misses_no_match_of_the_stated_length(rules_of):
    rules = rules_of("re:<[^>]*>")
    scanner, settled = Scanner(rules), 0
    for fed in range(1, 3 * MAX_HELD):
        settled += len(scanner.feed(b"<" if fed == 1 else b"x"))
        assert fed - settled <= MAX_HELD
    match = "<" + "x" * (LONGEST_MATCH - 2) + ">"
    rules = rules_of("re:<[^>]*>\nre:![^?]*[?]")
    for lead in range(LONGEST_MATCH - 3, LONGEST_MATCH + 4):
        assert masked(rules, "!" + "y" * lead + match) == "!" + "y" * lead + "#" * LONGEST_MATCH


def test_a_runaway_pattern_fails_by_its_line(rules_of):
    scanner = Scanner(rules_of("fine\nre:(a|aa|aaa){1,60}(b|c)\\1"))
    with pytest.raises(EngineError, match="pattern on line 2 ran for over"):
        scanner.feed(b"a" * 200 + b"!")


def test_a_long_list_of_terms(rules_of):
    draw = random.Random(1)
    terms = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(1000)]
    assert masked(rules_of("\n".join(terms)), f"{terms[500]} {terms[7][:-1]}") == f"######### {terms[7][:-1]}"


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfcat\r\nre:\\d+\r\n", b"cat\rre:\\d+", "\n \tcat\u200b\u00a0\n\nRE:\\d+ \n".encode()],
)
def test_files_as_editors_save_them(rules_of, content):
    assert masked(rules_of(content), "cat 12 dog") == "### ## dog"


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("row", ["{bare}{s}", "{s}{bare}{s}{s}", '"{quoted}"', '""{s}"{quoted}"{s}""'])
def test_files_as_spreadsheets_save_them(rules_of, row, separator):
    cells = ["# places", "Paris", "", '9" nails', r're:id="\d+"', "Rome # Italy's"]
    rows = [row.format(bare=cell, quoted=cell.replace('"', '""'), s=separator) for cell in cells]
    text = 'Paris places 9" nails id="12" Rome'
    assert masked(rules_of("\r\n".join(rows)), text) == "##### places ######## ####### ####"


@pytest.mark.parametrize(
    ("lines", "text", "expected"),
    [
        ('"Acme, Inc."  # a rival', "Acme, Inc. Acme", "########## Acme"),
        ('"# one, two",\n"kill*"\ncat # a, b', "one kill* kills cat", "one ##### kills ###"),
        ('"re:a,b{2,};",', "a,bb; a,bb", "##### a,bb"),
        (r"re:\d{2,}[,;](a,|(b);)c\,", "12,a,c, 12,a,c", "####### 12,a,c"),
        (r"re:a \# b|c [#] d", "a # b, c # d", "#####, #####"),
        ("\u200bre:\\d+\u2060\n\u202acat\u202c", "12 cat", "## ###"),
        ("cat\u2028dog\vrat", "dog rat cat", "### ### ###"),
        ("f***\n'tis\n-ish", "f*** 'tis -ish", "#### #### ####"),
    ],
)
def test_punctuation_that_is_meant(rules_of, lines, text, expected):
    assert masked(rules_of(lines), text) == expected


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        *((f"cat\nParis{mark}city", "line 2 .*several terms or columns") for mark in [*",;|\t，、；،", ", "]),
        ("巴黎，", "several terms or columns"),
        *((line, "must start with re:") for line in ["/paris/i", "regex:par.s", "re : par.s", "re：par.s"]),
        ('"Paris","city"', "several terms or columns"),
        *((rf"re:\d{{2,}}{mark}phone", "another column") for mark in ",;\t"),
        (r're:\d+,"a, b"', "another column"),
        (r"re:\d+  # phones", "cannot have a comment"),
        *((line, "quoted") for line in ['"New\nYork"', "'Paris'", "“Paris”", '["Paris"]', r"\bParis\b"]),
        *((line, "item of a list") for line in ["- Paris", "• Paris", "1. Paris"]),
        *((line, "markup") for line in ["**Paris**", "`Paris`", "<b>Paris</b>", "\x1b[32mParis\x1b[0m"]),
        ("kill*", "wildcard"),
        (",,\r\n,,\r\n", "no term and no pattern"),
        ("ok\nre:(", "line 2 .*missing"),
        ("re:a*", "line 1 .*empty text"),
        ("re:", "line 1 .*empty text"),
        ("x" * 129, "at most 128 characters"),
        ("# nothing\n", "no term and no pattern"),
        ("cat".encode("utf-16"), "save it as UTF-8"),
        ("cat".encode("utf-16-le"), "save the file as UTF-8"),
    ],
)
def test_a_bad_file_is_refused(rules_of, content, reason):
    with pytest.raises(LoadError, match=reason):
        rules_of(content)


def test_settings_that_would_guard_nothing_are_refused(tmp_path):
    assert load_guard(EngineSettings(), None) is None
    with pytest.raises(LoadError, match="needs a guard_file"):
        load_guard(EngineSettings(guard_action="stop"), None)
    with pytest.raises(LoadError, match=r"cannot read the guard file .*absent"):
        load_guard(EngineSettings(guard_file=str(tmp_path / "absent")), None)


@pytest.fixture(scope="module")
def pieces():
    """SentencePiece style: `encode` adds a space, and rare characters are spelled in bytes."""
    names = [
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "a",
        "▁a",
        "▁se",
        "cr",
        "et.",
        "▁b",
        "*",
    ]
    backend = Backend(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["</s>"])
    return Tokenizer(backend)


def screened(tokenizer, rules, names, *, masks=True, **params):
    """The text and the reason, had the model written these tokens. The ids must spell the same text."""
    vocabulary = tokenizer.vocabulary()
    processor = RequestProcessor(
        tokenizer, len(vocabulary), frozenset(), 4096, "", Guard(rules, masks, tokenizer)
    )
    screen = processor.prepare(Request("r", [1], SamplingParams(**params))).screen()
    text, ids = "", []
    for count, name in enumerate(names, start=1):
        delta = Delta("r", 0, "", [vocabulary[name]], "length" if count == len(names) else None)
        screen.filter(delta)
        text, ids = text + delta.text, ids + delta.token_ids
        if delta.finish_reason:
            break
    spelled = b"".join(tokenizer.token_bytes(id) for id in ids if id).decode(errors="replace")
    assert spelled == text + params.get("stop", "")
    return text, delta.finish_reason


def test_masked_tokens_are_spelled_again_exactly(pieces, rules_of):
    rules, secret = rules_of("secret\n猫"), ["▁a", "▁se", "cr", "et.", "▁b"]
    assert screened(pieces, rules, secret) == (" a ***. b", "length")
    assert screened(pieces, rules, secret, masks=False) == (" a ", "content_filter")
    assert screened(pieces, rules, ["▁se", "</s>", "cr", "et."]) == (" ***.", "length")
    assert screened(pieces, rules, ["▁a", "▁se", "cr"]) == (" a secr", "length")
    assert screened(pieces, rules, ["<0xE7>", "<0x8C>", "<0xAB>", "<0xFF>", "<0xE7>"]) == ("***��", "length")
    assert screened(pieces, rules, secret, stop="*") == (" a ", "stop")


def test_a_match_with_no_end_in_sight_ends_the_reply(pieces, rules_of):
    names = ["▁b", *["a"] * (2 * MAX_HELD)]
    assert screened(pieces, rules_of("re:ba+"), names) == (" ", "content_filter")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "guard.txt"
    path.write_text("friday\nre:urday\\, Sun\n")
    llm = LLM(SMOLLM, guard_file=str(path), max_model_len=256, speculative="ngram")

    def generate(prompt=DAYS, **params):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 8} | params)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs

    generate.decode = llm._engine.tokenizer.decode
    return generate


WEEK = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 2 + DAYS


def test_a_real_model_is_masked_in_text_ids_and_logprobs(guarded):
    (output,) = guarded(WEEK, logprobs=20)
    assert output.text == " Thursday, ***, Sat***day,"
    assert guarded.decode(output.token_ids) == output.text
    assert [position[0].token_id for position in output.logprobs] == output.token_ids
    assert output.cumulative_logprob == pytest.approx(
        sum(position[0].logprob for position in output.logprobs)
    )
    rivals = [item.decoded_token.strip().lower() for position in output.logprobs for item in position]
    assert "wednesday" in rivals and "friday" not in rivals


def test_a_stop_string_does_not_let_a_match_out_in_the_ids(guarded):
    (output,) = guarded(WEEK, stop="Friday")
    assert (guarded.decode(output.token_ids), output.finish_reason) == (" Thursday, ***", "stop")


@pytest.mark.parametrize("params", [{"n": 3, "temperature": 0.3, "seed": 1}, {"n": 2, "num_beams": 2}])
def test_every_choice_and_beam_is_guarded(guarded, params):
    for output in guarded(WEEK, **params):
        assert output.text.startswith(" Thursday, ***")
        assert guarded.decode(output.token_ids) == output.text


def test_a_reply_without_a_match_is_unchanged(tiny_llama, tmp_path):
    (tmp_path / "guard.txt").write_text("re:[a-z]..NEVER")
    plain, guarded = LLM(tiny_llama), LLM(tiny_llama, guard_file=str(tmp_path / "guard.txt"))
    variations = [{}, {"stop": ["e", "ab"], "min_tokens": 9}, {"stop_token_ids": list(range(70, 80))}]
    variations += [{"stop": "e", "include_stop_str_in_output": True}, {"skip_special_tokens": False}]
    params = [
        SamplingParams(max_tokens=60, seed=seed, logprobs=0, n=2, **each)
        for seed in range(4)
        for each in variations
    ]
    expected, actual = (
        llm.generate(["Hi"] * len(params), params, use_tqdm=False) for llm in (plain, guarded)
    )
    assert actual == expected
    assert guarded._engine.info.revision != plain._engine.info.revision
