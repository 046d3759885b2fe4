"""Checked reading of the metadata under an architecture's name."""

import math
from typing import Any

from upwell_engine.checkpoints.gguf.header import REQUIRED, Header
from upwell_engine.errors import LoadError


class Keys:
    def __init__(self, header: Header, architecture: str) -> None:
        self.header, self.architecture = header, architecture
        self.followed: set[str] = set()
        """Those that have been read."""
        # Layers that predict further tokens come last, and serving has no need of them.
        extra = self.get("nextn_predict_layers", int, 0)
        self.layers: int = self.size("block_count", most=len(header.tensors)) - extra
        if extra < 0 or self.layers < 1:
            raise self.refusal("nextn_predict_layers", extra)

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        self.followed.add(key)
        return self.header.get(f"{self.architecture}.{key}", kind, default)

    def size(self, key: str, default: Any = REQUIRED, most: int = 2**31, layer: int | None = None) -> int:
        """With `layer`, the key may have a value for each."""
        listed = None if layer is None else self.by_layer(key)
        size = listed[layer or 0] if listed else self.get(key, int, default)
        if not 0 < size <= most:
            raise self.refusal(key, size)
        return size

    def by_layer(self, key: str) -> list[int] | None:
        if not isinstance(values := self.get(key, object, None), list):
            return None
        if len(values) < self.layers or not all(isinstance(each, int) for each in values):
            raise self.refusal(key, values)
        return values[: self.layers]

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. Unless they are listed, only the last of each period is false."""
        if listed := self.by_layer(key):
            return list(map(bool, listed))
        period = self.size(key, period)
        return [(index + 1) % period != 0 for index in range(self.layers)]

    def positive(self, key: str, default: Any = REQUIRED) -> float:
        """Any other value would load, and make every logit NaN."""
        if not 0 < (number := self.get(key, float, default)) < math.inf:
            raise self.refusal(key, number)
        return number

    def unless_zero(self, key: str, default: float = 0) -> float | None:
        return self.positive(key, default) if self.get(key, float, default) else None

    def require(self, key: str, supported: Any) -> None:
        if (value := self.get(key, object, supported)) != supported:
            raise self.refusal(key, value)

    def refusal(self, key: str, value: Any) -> LoadError:
        path, name = self.header.path, f"{self.architecture}.{key}"
        return LoadError(f"{path} sets {name} to {value!r:.60}, which Upwell does not support")
