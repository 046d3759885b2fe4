"""Downloads from the Hugging Face hub. A restart needs no network, and never changes the model."""

import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from upwell_engine.checkpoints.gguf import names
from upwell_engine.errors import LoadError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")
COMPANIONS = (
    *VOCABULARIES,
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None

    def folder(self) -> Path:
        """File by file, as `from_pretrained` does, because some mirrors cannot list a repository."""
        with self._explained():
            if (folder := self._snapshot()) and _can_load(folder):
                # Other programs cache only what they need, and may leave the template or the end tokens.
                with suppress(Exception):
                    if self._unknown(folder, _small_files(folder)):
                        # Unlike a download, this does not retry for long where there is no network.
                        url = huggingface_hub.hf_hub_url(self.name, CONFIG, revision=folder.name)
                        huggingface_hub.get_hf_file_metadata(url)
                        self._complete(folder)
                return folder
            if folder and self._is_only_adapter(folder):
                return folder
            if not (config := self._download(CONFIG, self.revision)):
                if adapter := self._download_adapter():
                    return adapter
                self._refuse_gguf()
                raise LoadError(
                    f"the hub has no config.json for {self}: it is unknown, or not a Hugging Face checkpoint"
                )
            # The weights come last, so that a download that was cut short never looks complete.
            self._complete(folder := config.parent)
            is_sharded = (folder / INDEX).exists()
            if not self._download(WEIGHTS, folder.name, is_optional=is_sharded):
                if is_sharded:
                    self._download_all(_weight_files(folder), folder.name)
                elif not self._download_adapter():
                    self._refuse_gguf()
                else:
                    self._note_absent(folder, {WEIGHTS})
            return folder

    def adapter(self) -> Path:
        with self._explained():
            cached = self._snapshot()
            if folder := (cached if cached and _has_adapter(cached) else self._download_adapter()):
                return folder
            raise LoadError(f"{self} is not a folder, and the hub has no {ADAPTER_CONFIG} for it")

    def gguf(self, tag: str) -> Path:
        """The model's first file. `tag` is a quantisation or a file's name."""
        with self._explained():
            if cached := self._cached_gguf(tag, exactly=True):
                return cached
            # A file's own name needs no list.
            first = self._download(file := names.parts(tag)[0], self.revision) if ".gguf" in tag else None
            if not first:
                try:
                    files = self._list()
                except Exception:
                    if cached := self._cached_gguf(tag, exactly=False):
                        return cached
                    raise
                file = names.choose(str(self), files, tag)
                first = Path(hf_hub_download(self.name, file, revision=self.revision))
            self._download_all(names.parts(file)[1:], first.parents[file.count("/")].name)
            return first

    def __str__(self) -> str:
        return f"{self.name} at {self.revision}" if self.revision else self.name

    @property
    def _cache(self) -> Path:
        name = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(huggingface_hub.constants.HF_HUB_CACHE, name)

    def _snapshot(self) -> Path | None:
        revision = self.revision or "main"
        reference = self._cache / "refs" / revision
        folder = self._cache / "snapshots" / (reference.read_text() if reference.is_file() else revision)
        return folder if folder.is_dir() else None

    def _download_adapter(self) -> Path | None:
        if not (config := self._download(ADAPTER_CONFIG, self.revision, is_optional=True)):
            return None
        self._complete(folder := config.parent)
        if not self._download(CONFIG, folder.name, is_optional=True):
            self._note_absent(folder, {CONFIG})
        any(self._download(file, folder.name) for file in ADAPTER_WEIGHTS)
        return folder

    def _is_only_adapter(self, folder: Path) -> bool:
        """A repository may hold a merged model too."""
        return _has_adapter(folder) and not self._absent(folder).isdisjoint((CONFIG, WEIGHTS))

    def _cached_gguf(self, tag: str, exactly: bool) -> Path | None:
        if folder := self._snapshot():
            found = names.tagged(files_in(folder), tag, exactly)
            if len(found) == 1 and all((folder / part).exists() for part in names.parts(found[0])):
                return folder / found[0]
        return None

    def _list(self) -> list[str]:
        try:
            return HfApi().list_repo_files(self.name, revision=self.revision)
        except errors.HfHubHTTPError as error:
            if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
                raise
            raise LoadError(
                f"the hub answers {error.response.status_code} when asked for the files of {self}; "
                f"a mirror that cannot list them needs the file's name, as in {self.name}:FILE.gguf"
            ) from None

    def _refuse_gguf(self) -> None:
        with suppress(errors.HfHubHTTPError):
            if there := names.models(HfApi().list_repo_files(self.name, revision=self.revision)):
                raise LoadError(
                    f"{self} holds GGUF files; add a quantisation, as in {self.name}:Q4_K_M. "
                    f"It has {', '.join(there)}"
                )

    def _complete(self, folder: Path) -> None:
        """Fetches the small files. Some of them name others."""
        with ThreadPoolExecutor(8) as pool:
            absent = self._absent(folder)
            while wanted := sorted(self._unknown(folder, _small_files(folder)) - absent):
                found = pool.map(lambda file: self._download(file, folder.name, is_optional=True), wanted)
                absent |= {file for file, path in zip(wanted, found, strict=True) if not path}
        self._note_absent(folder, absent)

    def _note_absent(self, folder: Path, files: set[str]) -> None:
        (note := self._note(folder)).parent.mkdir(exist_ok=True)
        note.write_text("\n".join(sorted(self._absent(folder) | files)))

    def _note(self, folder: Path) -> Path:
        """Of the files that a commit lacks. The hub's client keeps none for a mirror's answers."""
        return self._cache / ".upwell_absent" / folder.name

    def _absent(self, folder: Path) -> set[str]:
        return set(note.read_text().splitlines()) if (note := self._note(folder)).is_file() else set()

    def _unknown(self, folder: Path, files: set[str]) -> set[str]:
        """Those that are neither here nor known not to exist."""
        files = files - self._absent(folder)
        return {file for file in files if not try_to_load_from_cache(self.name, file, revision=folder.name)}

    def _download_all(self, files: Iterable[str], commit: str) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: hf_hub_download(self.name, file, revision=commit), files))

    def _download(self, file: str, revision: str | None, is_optional: bool = False) -> Path | None:
        """None if the hub says that there is no such file. A failure must not pass for that."""
        try:
            return Path(hf_hub_download(self.name, file, revision=revision))
        except errors.EntryNotFoundError as error:
            # A mirror's 404 lacks the hub's error code, so it comes as a cache miss's cause. Some say 403.
            absent = (403, 404) if is_optional else (404,)
            answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code in absent:
                return None
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except LoadError:
            raise
        except errors.GatedRepoError:
            raise LoadError(
                f"{name} is gated: accept its terms on huggingface.co, and set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise LoadError(f"{name} has no branch, tag or commit {self.revision}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LoadError(
                f"unknown model {name}: it is neither a folder nor a model on huggingface.co"
            ) from None
        except Exception as error:  # The hub's client lets through whatever its HTTP library raises.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            reason = next(iter(str(cause or error).strip().splitlines()), type(error).__name__)
            raise LoadError(f"{name} is not a folder, and could not be downloaded: {reason}") from None


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _can_load(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError):
        needed = [CONFIG, "tokenizer_config.json", *_weight_files(folder)]
        has_vocabulary = any((folder / file).exists() for file in VOCABULARIES)
        return has_vocabulary and all((folder / file).exists() for file in needed)
    return False


def _has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and any((folder / file).exists() for file in ADAPTER_WEIGHTS)


def _weight_files(folder: Path) -> set[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return {WEIGHTS}
    return set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())


def _small_files(folder: Path) -> set[str]:
    """With the repository's own code, as far as the files here name it. Fetching code runs none."""
    modules = [name for file in folder.glob("*.py") for name in _RELATIVE_IMPORT.findall(file.read_text())]
    for config in (CONFIG, "tokenizer_config.json"):
        with suppress(OSError, ValueError, AttributeError):
            classes = json.loads((folder / config).read_bytes()).get("auto_map")
            modules += re.findall(r'"(\w+)\.\w+"', json.dumps(classes))
    return {*COMPANIONS, INDEX, "quantize_config.json", *(f"{module}.py" for module in modules)}
