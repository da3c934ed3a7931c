"""A loopback proxy that stands for a long way between two machines."""

import queue
import socket
import time
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from .lab import Lab, background

BYTES_AT_ONCE = 1 << 18
# Bounds what is on its way, as a TCP window does.
READS_ON_THEIR_WAY = 256


def forward(origin: socket.socket, destination: socket.socket, delay: float) -> None:
    on_their_way: queue.Queue[tuple[float, bytes]] = queue.Queue(READS_ON_THEIR_WAY)

    def deliver() -> None:
        while True:
            due, data = on_their_way.get()
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):
                if data:
                    destination.sendall(data)
                else:
                    destination.shutdown(socket.SHUT_WR)
            if not data:
                return

    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    background(deliver)
    with suppress(OSError):
        while data := origin.recv(BYTES_AT_ONCE):
            on_their_way.put((time.monotonic() + delay, data))
    on_their_way.put((time.monotonic() + delay, b""))


def far(lab: Lab, url: str, delay: float) -> str:
    """The URL of the same database, behind a proxy that adds so many seconds each way."""
    listener, port = lab.enter_context(socket.create_server(("127.0.0.1", 0))), urlsplit(url).port

    def accept() -> None:
        while True:
            client = lab.enter_context(listener.accept()[0])
            server = lab.enter_context(socket.create_connection(("127.0.0.1", port or 0)))
            background(partial(forward, client, server, delay))
            background(partial(forward, server, client, delay))

    background(accept)
    return url.replace(f":{port}/", f":{listener.getsockname()[1]}/")
