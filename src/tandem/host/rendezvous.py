"""Lets ranks exchange addresses, names and votes before they have a link."""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from tandem.contracts.messages import Publish
from tandem.files import write_atomically


class Store(Protocol):
    """A key-value store through which ranks find each other at start-up."""

    def put(self, key: str, text: str) -> None:
        """Store a text under a new key."""

    def get(self, key: str) -> str:
        """Blocks until the key is there. Whoever started the ranks ends them if one never comes."""


class RelayedStore:
    """For workers. The front end passes each entry on to every rank, so this needs no port and no file."""

    def __init__(self, send: Callable[[Publish], None]) -> None:
        self._send = send
        self._entries: dict[str, str] = {}
        self._changed = threading.Condition()

    def put(self, key: str, text: str) -> None:
        self._send(Publish(key, text))

    def get(self, key: str) -> str:
        with self._changed:
            self._changed.wait_for(lambda: key in self._entries)
            return self._entries.pop(key)

    def receive(self, entry: Publish) -> None:
        with self._changed:
            self._entries[entry.key] = entry.text
            self._changed.notify_all()


class FolderStore:
    """For isolated jobs, which have no connection to the front end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, key: str, text: str) -> None:
        write_atomically(self._file(key), text)

    def get(self, key: str) -> str:
        while True:
            try:
                return self._file(key).read_text(encoding="utf-8")
            except (FileNotFoundError, PermissionError):  # the second on Windows, while the file is being moved
                time.sleep(0.005)

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:24]


class Rendezvous:
    """One group of ranks. They must make the same calls in the same order."""

    def __init__(self, store: Store, name: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = store
        self._name = name
        self._round = 0

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which JSON must be able to hold."""
        if self.size == 1:
            return [value]
        self._round += 1
        self._store.put(f"{self._name} {self._round} {self.rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{self._name} {self._round} {rank}")) for rank in range(self.size)]
