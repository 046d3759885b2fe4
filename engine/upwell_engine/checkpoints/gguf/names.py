"""Which of a repository's files a tag such as Q4_K_M means. Imports neither torch nor gguf."""

import re
from collections.abc import Iterable

from upwell_engine.errors import LoadError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Image encoders, importance matrices and draft heads lie beside the models, often with the same tags.
_NO_MODEL = re.compile(r"mmproj|imatrix(_\w+)?\.gguf$|(^|/)mtp-", re.IGNORECASE)


def parts(file: str) -> list[str]:
    """All the files of a model, given any one of them."""
    if not (split := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{number:05}-of-{split[1]}", file) for number in range(1, int(split[1]) + 1)]


def models(files: Iterable[str]) -> list[str]:
    """The first file of each. One that is there both whole and split counts once."""
    found = {file for file in files if file.lower().endswith(".gguf") and not _NO_MODEL.search(file)}
    whole = {file for file in found if not _PART.search(file)}
    return sorted(whole | {parts(file)[0] for file in found if _PART.sub("", file) not in whole})


def tagged(files: Iterable[str], tag: str, exactly: bool = False) -> list[str]:
    """Q4_K is not Q4_K_M, nor F16 BF16. UD-Q4_K_M will do for Q4_K_M, unless `exactly`."""
    names = {file: f"{_PART.sub('', file)} {file}" for file in models(files)}
    pattern = rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)"
    found = [file for file in names if re.search(f"(?<!ud-){pattern}", names[file], re.IGNORECASE)]
    return found if found or exactly else [f for f in names if re.search(pattern, names[f], re.IGNORECASE)]


def choose(place: str, files: list[str], tag: str) -> str:
    found, there = tagged(files, tag), models(files)
    if len(found) > 1:
        raise LoadError(
            f"{place} has several {tag} files; put one's name after the colon: {', '.join(found)}"
        )
    if not found:
        raise LoadError(f"{place} has no {tag} file; it has {', '.join(there) or 'no GGUF models'}")
    return found[0]
