"""Wraps the LRU cache of cachetools, so that several threads can use it."""

import threading
from typing import Generic, TypeVar

from cachetools import LRUCache

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(Generic[Key, Value]):
    """A thread-safe LRU cache of at most `capacity` bytes. The caller gives the size of each entry."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[Key, tuple[Value, int]] = LRUCache(capacity, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    @property
    def size(self) -> float:
        return self._entries.currsize

    def get(self, key: Key) -> Value | None:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put(self, key: Key, value: Value, size: int) -> None:
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = (value, size)

    def discard(self, key: Key) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def trim(self, size: int) -> None:
        """Evict the least recently used entries until at most `size` bytes are left."""
        with self._lock:
            while self._entries.currsize > max(size, 0):
                self._entries.popitem()
