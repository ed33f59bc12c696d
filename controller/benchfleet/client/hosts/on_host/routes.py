"""Finding out how this host can reach the broker."""

import contextlib
import random
import socket
import ssl
import threading
import time
from urllib.parse import urlsplit

REACH_SECONDS = 3.0
TUNNEL_PORTS = range(20_000, 32_768)
"""Linux gives higher ports to outgoing connections, so these are likely to stay free."""


def reachable(urls: list[str], ca: str) -> list[str]:
    """Those of the URLs at which this cluster's own server answers, as its certificate shows."""
    context = ssl.create_default_context(cadata=ca)
    found = set()

    def greet(url: str) -> None:
        address = urlsplit(url)
        with contextlib.suppress(OSError), socket.create_connection((address.hostname, address.port or 0)) as link:
            with link.makefile("rb") as greeting:
                greeting.readline(2**16)
            context.wrap_socket(link, server_hostname=address.hostname).close()
            found.add(url)

    # Threads that can be left behind, since a name lookup has no timeout.
    threads = [threading.Thread(target=greet, args=[url], daemon=True) for url in urls]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + REACH_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return [url for url in urls if url in found]


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.SystemRandom().sample(TUNNEL_PORTS, len(TUNNEL_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports
