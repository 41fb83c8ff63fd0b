"""Sends typed, length-prefixed MessagePack over TCP. Nothing received is ever executed."""

import contextlib
import socket
import struct
import threading
from typing import Any

import msgspec

_LENGTH = struct.Struct("<I")


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Wire:
    """One end of a connection. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._reader = connection.makefile("rb")
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()

    def send(self, message: msgspec.Struct | bytes) -> None:
        """Send a message, or bytes that `frame` made."""
        data = message if isinstance(message, bytes) else frame(message)
        with self._sending:
            self.connection.sendall(data)

    def receive(self, max_bytes: int = 2**32) -> Any:
        """Return the next message. Raises OSError when the other end has gone or speaks nonsense."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > max_bytes:
            raise ConnectionError(f"a message of {length} bytes is too long")
        try:
            return self._decoder.decode(self._read(length))
        except msgspec.DecodeError as error:
            raise ConnectionError(f"unreadable message: {error}") from error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.connection.close()

    def _read(self, count: int) -> bytes:
        data = b"" if self._reader.closed else self._reader.read(count)
        if len(data) < count:
            raise ConnectionError("the connection closed")
        return data
