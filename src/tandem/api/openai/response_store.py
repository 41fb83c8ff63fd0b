"""Recent replies of the Responses API, in memory, for `previous_response_id` and item references."""

from typing import Any

import msgspec

from tandem.api.json_size import measure_json
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import reserve
from tandem.errors import RequestError

STORE_BYTES = 128 << 20


class ResponseStore:
    def __init__(self) -> None:
        self._entries: BoundedCache[tuple[str, str], bytes] = BoundedCache(STORE_BYTES)

    def save(self, response: dict[str, Any], inputs: list[Any]) -> None:
        self._put("history", response["id"], [*inputs, *response["output"]])
        self._put("response", response["id"], response)
        for item in response["output"]:
            self._put("item", item["id"], item)

    def response(self, name: str) -> dict[str, Any]:
        return self._get("response", name, "response_id")

    def history(self, name: str) -> list[Any]:
        """A response's input items, then its output items."""
        return self._get("history", name, "previous_response_id")

    def item(self, name: str) -> dict[str, Any]:
        return self._get("item", name, "input")

    def delete(self, name: str) -> None:
        items = [("item", item["id"]) for item in self.response(name)["output"]]
        for key in [("response", name), ("history", name), *items]:
            self._entries.discard(key)

    def _put(self, kind: str, name: str, value: Any) -> None:
        encoded = msgspec.json.encode(value)
        self._entries.put((kind, name), encoded, len(encoded) + 300)

    def _get(self, kind: str, name: str, param: str) -> Any:
        encoded = self._entries.get((kind, name))
        if encoded is None:
            message = f"`{name[:100]}` is not stored: only recent responses are kept. Send the whole conversation."
            raise RequestError(message, param=param, status=404)
        reserve(measure_json(encoded).decoded_bytes, "its stored history")
        return msgspec.json.decode(encoded)
