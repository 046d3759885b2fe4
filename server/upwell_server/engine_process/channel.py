"""Typed messages over a Unix socket. The kernel closes it when a process dies."""

import socket
import struct
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec

from upwell_server.engine_process.protocol import Message, Question

LENGTH = struct.Struct("<I")
GATHER_SECONDS = 0.04
"""Messages that are not urgent travel together this often, so a fast engine wakes its peer seldom."""
FRAME_BYTES = 2**20
"""A frame ends with the request that passes this, so a queue of images is neither copied nor sent whole."""


class Channel:
    """One end of a connection. `post` never blocks, whatever the other end does."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self._unread: list[Any] = []
        self._outbox: deque[Message | None] = deque()
        self._posted = threading.Event()
        self._urgent = threading.Event()
        self._writer = threading.Thread(target=self._write, name="channel", daemon=True)
        self._writer.start()

    def post(self, message: Message | None, *, urgent: bool = True) -> None:
        """Queues a message. None tells the other end that no more follow."""
        self._outbox.append(message)
        self._posted.set()
        if urgent:
            self._urgent.set()

    def receive(self, most: int | None = None) -> list[Any]:
        """Blocks for the next messages. Returns none once the other end has gone."""
        unread = self._unread or self._read_frame()
        messages = unread[:most]
        self._unread = unread[len(messages) :]
        return messages

    def cut(self) -> None:
        """Ends `receive` as if the other end had gone. Any thread."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        self.post(None)
        self._writer.join()
        self._reader.close()
        self._connection.close()

    def _read_frame(self) -> list[Any]:
        with suppress(OSError, struct.error):
            (length,) = LENGTH.unpack(self._reader.read(LENGTH.size))
            frame = self._reader.read(length)
            if len(frame) == length:
                return self._decoder.decode(frame)
        return []

    def _write(self) -> None:
        try:
            while self._write_posted():
                self._urgent.wait(GATHER_SECONDS)
        except OSError:
            pass  # The reader sees the same loss, and acts on it.
        finally:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)

    def _write_posted(self) -> bool:
        self._posted.wait()
        self._posted.clear()
        self._urgent.clear()
        messages, size, is_open = [], 0, True
        for left in reversed(range(len(self._outbox))):
            if (message := self._outbox.popleft()) is None:
                is_open = False
            else:
                messages.append(message)
                size += len(message.request) if isinstance(message, Question) else 0
            if messages and (size > FRAME_BYTES or not left):
                frame = msgspec.msgpack.encode(messages)
                self._connection.sendall(LENGTH.pack(len(frame)) + frame, socket.MSG_NOSIGNAL)
                messages, size = [], 0
        return is_open
