"""API keys and admin keys. Only their digests are kept."""

import hashlib
import hmac
import os
from contextlib import suppress
from pathlib import Path

from upwell_engine.errors import InvalidArgument
from upwell_server.apis.common.errors import HttpError
from upwell_server.gateway.settings import ADMIN_KEY_VARIABLE, KEY_VARIABLE


class Keys:
    def __init__(self, file: str | None) -> None:
        """Reads the environment and `file`. No message quotes a key."""
        keys, admin_keys = _read_variable(KEY_VARIABLE), _read_variable(ADMIN_KEY_VARIABLE)
        if file is not None:
            keys += _read_file(file)
        if set(keys) & set(admin_keys):
            raise InvalidArgument(f"${ADMIN_KEY_VARIABLE} must not hold a key that is also an API key")
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._admin_digests = [hashlib.sha256(key.encode()).digest() for key in admin_keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def caller(self, authorization: bytes, bare_key: bytes | None = None) -> str:
        """Names the holder of either header's key without revealing it. Empty if no key is required."""
        if bare_key and self._digests:
            with suppress(HttpError):
                return _holder(b"Bearer " + bare_key, self._digests, "API key")
        return _holder(authorization, self._digests, "API key") if self._digests else ""

    def admin(self, authorization: bytes) -> str:
        """As `caller`, but a key is always required."""
        if not self._admin_digests:
            raise HttpError(
                401, f"an admin key is required, and the gateway has none in ${ADMIN_KEY_VARIABLE}"
            )
        return _holder(authorization, self._admin_digests, "admin key")


def _holder(authorization: bytes, digests: list[bytes], noun: str) -> str:
    scheme, _, key = authorization.partition(b" ")
    digest = hashlib.sha256(key.strip()).digest()
    # Every key is compared in full, so the time taken tells nothing.
    matches = sum(hmac.compare_digest(digest, known) for known in digests)
    if not matches or scheme.lower() != b"bearer":
        raise HttpError(401, f"a valid {noun} is required, in the header `Authorization: Bearer KEY`")
    return digest.hex()


def _read_variable(name: str) -> list[str]:
    listed = [key.strip() for key in os.environ.get(name, "").split(",")]
    return [_checked(key, f"${name}") for key in listed if key]


def _read_file(file: str) -> list[str]:
    try:
        data = Path(file).expanduser().read_bytes()
        lines = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
    except OSError as error:
        raise InvalidArgument(f"cannot read the key file {file}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"the key file {file} is not UTF-8 or UTF-16 text") from None
    numbered = enumerate((line.strip() for line in lines), start=1)
    keys = [_checked(line, f"line {n} of {file}") for n, line in numbered if line and line[0] != "#"]
    if not keys:
        raise InvalidArgument(f"the key file {file} holds no key")
    return keys


def _checked(key: str, place: str) -> str:
    # These mean a list, a quoted key or a spreadsheet's empty row. None may pass for a key.
    if not (key.isascii() and key.isprintable()) or any(mark in key for mark in " ,;\"'"):
        raise InvalidArgument(
            f"{place} has a key with a space, comma, semicolon or quote, or one that is not printable ASCII"
        )
    return key
