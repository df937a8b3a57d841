"""A TCP proxy in front of a private server, which cuts and stalls connections on demand."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator

from chaos.server import HOST, Server, free_port


class Proxy:
    def __init__(self, server: Server) -> None:
        self.port = free_port()
        self.url = server.url(self.port)
        self._server_port = server.port
        self._sockets: set[socket.socket] = set()
        self._refusing = False
        self._requests_flow, self._replies_flow = threading.Event(), threading.Event()
        self._resume()

    def __enter__(self) -> Proxy:
        self._listener = socket.create_server((HOST, self.port))
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *error: object) -> None:
        _hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def cut(self) -> None:
        """Break every open connection, losing whatever a stall holds back."""
        for connection in self._sockets.copy():
            _hang_up(connection)

    @contextlib.contextmanager
    def down(self) -> Iterator[None]:
        """Break every connection, new ones too."""
        self._refusing = True
        self.cut()
        try:
            yield
        finally:
            self._refusing = False

    @contextlib.contextmanager
    def stalled(self, *, replies_only: bool = False) -> Iterator[None]:
        """Keep connections open but hold their bytes back."""
        self._replies_flow.clear()
        if not replies_only:
            self._requests_flow.clear()
        try:
            yield
        finally:
            self._resume()

    def _resume(self) -> None:
        self._requests_flow.set()
        self._replies_flow.set()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.socket() as server:
            pair = {client, server}
            self._sockets.update(pair)
            try:
                if not self._refusing:
                    server.connect((HOST, self._server_port))
                    self._relay(client, server)
            finally:
                self._sockets.difference_update(pair)

    def _relay(self, client: socket.socket, server: socket.socket) -> None:
        replies = threading.Thread(
            target=_copy, args=(server, client, self._replies_flow), daemon=True
        )
        replies.start()
        _copy(client, server, self._requests_flow)
        replies.join()


def _copy(source: socket.socket, target: socket.socket, flow: threading.Event) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(65536)) and flow.wait():
            target.sendall(data)
    flow.wait()  # A stalled network does not carry the news of a hang-up either.
    _hang_up(source)
    _hang_up(target)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
