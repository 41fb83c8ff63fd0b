"""Stores recent replies of the Responses API in memory, for `previous_response_id` and item references."""

from typing import Any

import msgspec

from tandem.api.bodies import decode_json
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError

STORE_BYTES = 128 << 20
_ENTRY_OVERHEAD_BYTES = 300
_PURPOSE = "its stored history"


class ResponseStore:
    """Holds the latest responses, their histories and their output items as JSON, up to STORE_BYTES in all."""

    def __init__(self) -> None:
        self._entries: BoundedCache[tuple[str, str], bytes] = BoundedCache(STORE_BYTES)

    def save(self, response: dict[str, Any], inputs: list[Any]) -> None:
        self._put("history", response["id"], [*inputs, *response["output"]])
        self._put("response", response["id"], response)
        for item in response["output"]:
            self._put("item", item["id"], item)

    def response(self, name: str) -> dict[str, Any]:
        return msgspec.json.decode(self.encoded_response(name))

    def encoded_response(self, name: str) -> bytes:
        return self._get("response", name, "response_id")

    def history(self, name: str, charge: Charge) -> list[Any]:
        """Return a response's input items, then its output items. They are charged as if they were sent again."""
        return decode_json(self._get("history", name, "previous_response_id"), charge, _PURPOSE)

    def item(self, name: str, charge: Charge) -> dict[str, Any]:
        return decode_json(self._get("item", name, "input"), charge, _PURPOSE)

    def delete(self, name: str) -> None:
        items = [("item", item["id"]) for item in self.response(name)["output"]]
        for key in [("response", name), ("history", name), *items]:
            self._entries.discard(key)

    def _put(self, kind: str, name: str, value: Any) -> None:
        encoded = msgspec.json.encode(value)
        self._entries.put((kind, name), encoded, len(encoded) + _ENTRY_OVERHEAD_BYTES)

    def _get(self, kind: str, name: str, param: str) -> bytes:
        encoded = self._entries.get((kind, name))
        if encoded is None:
            message = f"`{name[:100]}` is not stored: only recent responses are kept. Send the whole conversation."
            raise RequestError(message, param=param, status=404)
        return encoded
