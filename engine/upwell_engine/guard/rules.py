"""Reads a guard file: one blocked term on a line, or `re:` and a pattern.

A line that may mean something else, such as a row of a table, is refused: taken as it stands, it would
never match, and nobody would notice.
"""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import regex

from upwell_engine.errors import LoadError

PATTERN_PREFIX = "re:"
MAX_TERM_LENGTH = 128

# In these scripts nothing marks where a word ends, so a term may start and end anywhere.
_UNSPACED = "".join(
    rf"\p{{scx={script}}}" for script in ("Han", "Hira", "Kana", "Hang", "Thai", "Laoo", "Khmr", "Mymr")
)
_LETTER = rf"[^\W_{_UNSPACED}]"
_WORD_EDGE = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"
_COMMENT = regex.compile(r"(?:^|\s)#+(?:\s.*|[,;|]*$)")
# Pasted lists bring these along unseen. The joiners, which some scripts are spelled with, are not among them.
_UNSEEN = r"[^\P{Cf}\u200c\u200d]"
_QUOTED = regex.compile(r'"((?:[^"]|"")*)"(?:[\s,;|]|"")*(?:#\s.*)?')
_BRACKETED = regex.compile(r"\\.|\[\^?\]?(?:\\.|[^]])*+\]|\{\d*,\d*\}|\((?:(?R)|[^()])*+\)")
_DOUBTFUL_TERMS = {
    r"[,;|\t，、；｜،؛]": "several terms or columns",
    r"""^[\[{]*["\\]|^['‘“„«].*['’”“»]$""": "quoted, or code of some kind",
    r"^(?:[-*•–]|\d+[.)])\s": "an item of a list",
    r"^([*_`]).*\1$|.</\w+>$|\x1b": "wrapped in markup",
    r"^/.+/[a-z]*$|^(?i:regexp?|pattern)\s*:|^(?i:re)\s*[:：]": "a pattern, which must start with re:",
    r"^\*\w|\w\*$": "a wildcard, which only a pattern can have",
}
_SPELLINGS = {" ": r"\s+", "'": "['’]", "’": "['’]"}

Trie = dict[str, "Trie"]


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: regex.Pattern
    unsettled: regex.Pattern
    """Matches only partially, and does so wherever more text could change what `pattern` finds."""

    @classmethod
    def compile(cls, name: str, source: str) -> "Rule":
        pattern = regex.compile(source)
        # Partial matching takes the end of the text for a real word edge, unless a character is asked for.
        patient = regex.sub(r"\\.", lambda m: rf"(?=[\s\S]){m[0]}" if m[0][1] in "bBmM" else m[0], source)
        return cls(name, pattern, regex.compile(rf"(?:{patient})[\s\S](*FAIL)"))


def read_rules(path: Path) -> list[Rule]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise LoadError(f"cannot read the guard file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise LoadError(
            f"the guard file {path} is not UTF-8 at byte {error.start}; save it as UTF-8"
        ) from None
    rules, terms = [], []
    for number, line in enumerate(lines, start=1):
        try:
            if "\0" in line:
                raise ValueError("it holds a zero byte; save the file as UTF-8")
            # A spreadsheet pads a row with empty cells, and quotes a cell that holds a separator.
            line = regex.sub(rf'^(?:(?:"")?[\s,;|]|{_UNSEEN})+|(?:\s|{_UNSEEN})+$', "", line)
            if quoted := _QUOTED.fullmatch(line):
                line = quoted[1].replace('""', '"').strip()
            if line.lower().startswith(PATTERN_PREFIX):
                source = line[len(PATTERN_PREFIX) :].lstrip()
                rules.append(_pattern_rule(f"pattern on line {number}", source, bool(quoted)))
            elif term := _term(_COMMENT.sub("", line), bool(quoted)):
                terms.append(term)
        except (ValueError, regex.error, RecursionError, OverflowError) as error:
            raise LoadError(f"cannot use line {number} of the guard file {path}: {error}") from None
    if terms:
        rules.append(_terms_rule(terms))
    if not rules:
        raise LoadError(f"the guard file {path} holds no term and no pattern")
    return rules


def _pattern_rule(name: str, source: str, is_quoted: bool) -> Rule:
    if not is_quoted:
        source = regex.sub(r"(\\.)|[\s,;]+$", lambda found: found[1] or "", source)
    outermost = _BRACKETED.sub("_", source)
    if not is_quoted and regex.search(r"[,;\t]", outermost):
        raise ValueError(r"the pattern may run into another column; remove that, or write \, or \; or \t")
    if regex.search(r"\s#+\s", outermost):
        raise ValueError(r"a pattern cannot have a comment; move it to a line of its own, or write \#")
    rule = Rule.compile(name, source)
    if rule.pattern.match(""):
        raise ValueError("the pattern matches the empty text")
    return rule


def _term(line: str, is_quoted: bool) -> str:
    term = regex.sub(_UNSEEN, "", line)
    if not is_quoted:
        term = regex.sub(r"[\s,;|]+$", "", term)
        for sign, doubt in _DOUBTFUL_TERMS.items():
            if regex.search(sign, term):
                raise ValueError(
                    f"{term!r:.60} may be {doubt}. Give each term a line with nothing else on it, "
                    "in double quotes if it is meant as it stands"
                )
    term = " ".join(term.split())
    if len(term) > MAX_TERM_LENGTH:
        raise ValueError(f"a term may have at most {MAX_TERM_LENGTH} characters, not {len(term)}")
    return term


def _terms_rule(terms: list[str]) -> Rule:
    """All in one pattern, shaped as a trie, so that a long list costs little more than a short one."""
    trie: Trie = {}
    for spelling in {unicodedata.normalize(form, term) for term in terms for form in ("NFC", "NFD")}:
        node = trie
        for character in spelling:
            # One branch for both cases, so that the longest term wins.
            lower = character.lower() if len(character.lower()) == 1 else character
            node = node.setdefault(_SPELLINGS.get(lower) or regex.escape(lower), {})
        node[""] = {}
    return Rule.compile("list of terms", f"{_WORD_EDGE}(?i:{_alternatives(trie)}){_WORD_EDGE}")


def _alternatives(trie: Trie) -> str:
    branches = [atom + _alternatives(trie[atom]) for atom in sorted(trie, reverse=True)]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
