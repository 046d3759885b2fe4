"""A folder in which some linear layers are quantised, each as several tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from upwell_engine.checkpoints.checkpoint import FLOAT_TYPES, Checkpoint
from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import Matrix, dense
from upwell_engine.models.architecture import Architecture


class PackedCheckpoint(Checkpoint, ABC):
    scales_name: str
    """A layer that has this tensor is quantised."""

    def __init__(self, folder: Path, model: Architecture, settings: dict[str, Any]) -> None:
        super().__init__(folder, model.family.root)
        self._family = model.family
        self._configure(settings)
        self.algorithm = str(settings.get("algorithm") or settings.get("method") or settings["quant_method"])
        if "autoround_version" in settings:  # It borrows AWQ's format and GPTQ's.
            self.algorithm = "autoround"

    @abstractmethod
    def _configure(self, settings: dict[str, Any]) -> None:
        """Refuses a variant that we would get wrong, and sets `quantization`."""

    @abstractmethod
    def _unpack(self, layer: str, outputs: int, inputs: int) -> Matrix:
        """`layer` lacks the `.weight`."""

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or self._scales_of(name) is not None

    def dtype_name(self, name: str) -> str:
        return super().dtype_name(self._scales_of(name) or name)

    def read(self, name: str, *shape: int) -> Tensor:
        if not self._scales_of(name):
            return super().read(name, *shape)
        return dense(self._unpack(name.removesuffix(".weight"), *shape))

    def matrix(self, name: str, outputs: int, inputs: int, inputs_first: bool = False) -> Matrix:
        if not self._scales_of(name):
            return super().matrix(name, outputs, inputs, inputs_first)
        return self._unpack(name.removesuffix(".weight"), outputs, inputs)

    def refuse_unread(self) -> None:
        # AutoGPTQ gave every quantised layer a bias, of zeros if the model has none.
        self._unread = {
            name for name in sorted(self._unread) if not name.endswith(".bias") or self._stored(name).any()
        }
        super().refuse_unread()

    def _scales_of(self, name: str) -> str | None:
        scales = f"{name.removesuffix('.weight')}.{self.scales_name}"
        return scales if scales in self._places else None

    def _part(self, name: str, *shape: int, types: Collection[str] = ("I32",)) -> Tensor:
        self._require(name, types)
        return self._checked(name, shape)

    def _scales(self, layer: str, *shape: int) -> Tensor:
        return self._part(f"{layer}.{self.scales_name}", *shape, types=FLOAT_TYPES)


def choice(settings: dict[str, Any], option: str, supported: Collection[Any], default: Any = None) -> Any:
    """The option's value, in lower case. If it is not set, that is `default`."""
    value = default if settings.get(option) is None else settings[option]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(each) and value == each for each in supported):
        raise refusal(option, value, f"; the supported values are {', '.join(map(str, supported))}")
    return value


def refuse_if_set(settings: dict[str, Any], *options: str) -> None:
    for option in options:
        if settings.get(option):
            raise refusal(option, settings[option])


def group_size(settings: dict[str, Any], default: int = -1) -> int | None:
    """None is a whole row."""
    size = default if settings.get("group_size") is None else settings["group_size"]
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise refusal("group_size", size)
    return None if size == -1 else size


def refusal(option: str, value: Any, remedy: str = "") -> LoadError:
    return LoadError(
        f"the model's quantization_config sets {option} to {value!r:.80}, "
        f"which Upwell does not support{remedy}"
    )
