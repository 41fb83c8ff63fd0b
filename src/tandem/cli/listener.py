"""Binds the HTTP port before the model loads, and opens the port afterwards.

A port that is in use is then reported at once, and not after minutes of loading.
"""

import errno
import socket
import sys

from tandem.errors import TandemError


def claim(host: str, port: int) -> socket.socket:
    """Bind a socket to the port.

    It refuses connections until `open_to_clients`, so an open port means a ready server.
    """
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise TandemError(f"--host {host!r} is not an address or a known name. Try 127.0.0.1 or 0.0.0.0.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    try:
        if sys.platform == "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        try:
            listener.bind(address)
        except OSError:
            # The last run's closed connections may still hold the port, and SO_REUSEADDR ignores them. We try without
            # it first, because two servers that both set it can both bind. One would then fail only after loading.
            _allow_reuse(listener)
            listener.bind(address)
    except OSError as error:
        listener.close()
        raise _explain(error, host, port) from None
    return listener


def open_to_clients(listener: socket.socket) -> None:
    try:
        _allow_reuse(listener)
        listener.listen(2048)
    except OSError as error:
        raise _explain(error, *listener.getsockname()[:2]) from None


def _allow_reuse(listener: socket.socket) -> None:
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def _explain(error: OSError, host: str, port: int) -> TandemError:
    if error.errno == errno.EADDRINUSE:
        return TandemError(f"Port {port} on {host} is already in use. Stop what holds it, or choose another port.")
    return TandemError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another address or port.")
