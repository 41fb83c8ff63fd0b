"""A cache that forgets its least recently used entries."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(Generic[Key, Value]):
    """Holds at most `capacity` bytes, by the sizes that callers give. Safe across threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value, size: int) -> None:
        with self._lock:
            if size > self._capacity or key in self._entries:
                return
            self._entries[key] = (value, size)
            self.size += size
            while self.size > self._capacity:
                self.size -= self._entries.popitem(last=False)[1][1]

    def discard(self, key: Key) -> None:
        with self._lock:
            if key in self._entries:
                self.size -= self._entries.pop(key)[1]
