"""A TCP proxy on loopback that can stand for a broken network."""

import contextlib
import socket
import threading


class Proxy:
    """While it is partitioned, bytes are held and nobody is told, as when a cable is pulled."""

    def __init__(self, target_port: int) -> None:
        self.turned_away = 0
        """Connections that came while nothing listened on the target port."""
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        self._outward, self._homeward = threading.Event(), threading.Event()
        self._sockets: set[socket.socket] = set()
        self.heal()
        threading.Thread(target=self._accept, daemon=True).start()

    def partition(self, *, replies_only: bool = False) -> None:
        self._homeward.clear()
        if not replies_only:
            self._outward.clear()

    def heal(self, *, reset: bool = False) -> None:
        """What was held arrives late. With `reset` it is lost, along with its connections."""
        for end in self._sockets.copy() if reset else ():
            _hang_up(end)
        self._outward.set()
        self._homeward.set()

    def close(self) -> None:
        _hang_up(self._listener)
        self._listener.close()
        self.heal(reset=True)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.socket() as server:
            if server.connect_ex(self._target):
                self.turned_away += 1
                return
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.add(end)
            replies = threading.Thread(target=_pump, args=[server, client, self._homeward], daemon=True)
            replies.start()
            _pump(client, server, self._outward)
            replies.join()
            self._sockets.difference_update((client, server))


def _pump(source: socket.socket, sink: socket.socket, passable: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            passable.wait()
            sink.sendall(data)
    passable.wait()
    _hang_up(source)
    _hang_up(sink)


def _hang_up(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
