"""A loopback TCP proxy that can stop forwarding without closing anything, as a host that vanishes does."""

import asyncio
import contextlib
import socket
import threading
from urllib.parse import urlsplit

from upwell_client.watched import WatchedTransport


class Cable:
    def __init__(self, target):
        parts = urlsplit(target)
        self._target = parts.hostname, parts.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{parts.scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]
        self._cut, self._whole = threading.Event(), threading.Event()
        self._whole.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_cut(self):
        return self._cut.is_set()

    def cut(self):
        self._whole.clear()
        self._cut.set()

    def mend(self):
        """Connections from before the cut stay silent. Those tried since then go through."""
        self._cut = threading.Event()
        self._whole.set()

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self._whole.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                self._whole.wait()
                self._sockets.append(far := socket.create_connection(self._target))
                for ends in ((near, far), (far, near)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_forward, args=(*ends, self._cut), daemon=True).start()


def _forward(source, sink, cut):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            if not cut.is_set():
                sink.sendall(data)
        if not cut.is_set():
            sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def cable_to(url, monkeypatch):
    """A watched client's seconds pass only while the cable is cut, and then quickly."""

    async def tick(transport):
        await asyncio.sleep(0.01)
        while not cable.is_cut:
            await asyncio.sleep(0.01)

    monkeypatch.setattr(WatchedTransport, "_tick", tick)
    with contextlib.closing(Cable(url)) as cable:
        yield cable
