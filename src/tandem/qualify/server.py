"""Reads what a server says of itself, and picks the part that identifies the server."""

from typing import Any

import msgspec

from tandem.qualify.client import LOOKUP_TIMEOUT, Endpoint, Unavailable, json_object
from tandem.qualify.reports.redact import redact


class ServerFacts(msgspec.Struct):
    """A server's description of itself, with secrets and private addresses removed."""

    url: str = ""
    identity: dict[str, Any] = {}
    """The model, the versions and the flags. Nothing that a restart alone would change."""
    max_context: int | None = None
    status: dict[str, Any] = {}
    """A Tandem server's GET /status."""

    @property
    def restarts(self) -> int:
        restarts = self.status.get("restarts")
        return restarts if isinstance(restarts, int) else 0

    def usable_context(self, wanted: int) -> int:
        """Return a prompt length to aim for.

        The length leaves room for the answer, and for a vocabulary that needs more tokens.
        """
        return min(wanted, max(48, int(0.9 * self.max_context) - 128)) if self.max_context else wanted


async def describe(endpoint: Endpoint, timeout: float = LOOKUP_TIMEOUT) -> ServerFacts:
    """Raises Unavailable rather than return a part, which would look like a change."""

    async def look_up(path: str) -> dict[str, Any]:
        response = await endpoint.get(endpoint.root + path, timeout)
        if response.status_code in (429, 500, 502, 503, 504):
            raise Unavailable(f"{endpoint.root}{path} got HTTP {response.status_code}. Wait until the server is ready.")
        return json_object(response)

    await endpoint.find_model(timeout)
    entry, status = endpoint.entry, await look_up("/status")
    status = status if "ranks" in status else {}
    llama = await look_up("/props") if entry.get("owned_by") == "llamacpp" else {}
    identity = {
        "model": endpoint.model,
        "weights": entry.get("root") or llama.get("model_path"),
        "software": entry.get("owned_by"),
        "version": (await look_up("/version")).get("version") or llama.get("build_info"),
    }
    context = entry.get("max_model_len") or (llama.get("default_generation_settings") or {}).get("n_ctx")
    if status:  # Its context length follows the free memory, which a restart can change.
        identity |= {name: status.get(name) for name in ("versions", "launch_arguments", "environment")}
    else:
        identity["max_context"] = context
    facts = {
        "url": endpoint.base,
        "identity": {name: value for name, value in identity.items() if value is not None},
        "max_context": context if isinstance(context, int) else None,
        "status": status,
    }
    return ServerFacts(**redact(facts, endpoint.secrets))


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
