"""Addresses and ports, for the launcher and the gateway."""

import contextlib
import errno
import ipaddress
import socket
from http.client import HTTPConnection, HTTPException

from upwell_engine.errors import InvalidArgument


def resolve(host: str, flag: str = "--host") -> str:
    """The numeric address to bind, so that every listener agrees on what a name such as localhost means."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidArgument(f"{flag} {host!r} is not an address or a known host name") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(address: str, port: int, flag: str, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=backlog)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidArgument(f"port {port} is in use; choose another with {flag}") from None
        raise InvalidArgument(f"cannot listen on {address} at {flag} {port}: {error.strerror}") from None


def authority(address: str, port: int) -> str:
    """The host:port at which a client on this machine reaches a listener on `address`."""
    if ipaddress.ip_address(address).is_unspecified:
        address = "::1" if ":" in address else "127.0.0.1"
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def answers(authority: str, path: str) -> bool:
    try:
        with contextlib.closing(HTTPConnection(authority, timeout=2)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
