"""Arrays as the raw bytes that both of Triton's protocols carry."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from upwell_client.errors import InvalidArgument


class RawTensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes


def utf8(name: str, value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must hold text, not {type(value).__name__}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid UTF-8 at character {error.start}") from None


def to_raw(name: str, array: np.ndarray) -> RawTensor:
    if not isinstance(array, np.ndarray | np.generic):
        raise InvalidArgument(f"{name} must be a NumPy array, not {type(array).__name__}")
    if array.dtype.kind in "OSUT":
        return RawTensor(name, "BYTES", array.shape, join_strings(utf8(name, item) for item in array.flat))
    native = array.dtype.newbyteorder("=")
    datatype = np_to_triton_dtype(native)
    if datatype is None:
        raise InvalidArgument(f"{name} has the dtype {array.dtype}, which Triton cannot carry")
    return RawTensor(name, datatype, array.shape, array.astype(native, copy=False).tobytes())


def join_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(len(string).to_bytes(4, "little") + string for string in strings)


def split_strings(data: bytes) -> list[bytes]:
    strings, end = [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end])
    return strings


def to_array(tensor: RawTensor) -> np.ndarray:
    if tensor.datatype == "BYTES":
        return np.array(split_strings(tensor.data), dtype=object).reshape(tensor.shape)
    return np.frombuffer(tensor.data, triton_to_np_dtype(tensor.datatype)).reshape(tensor.shape).copy()
