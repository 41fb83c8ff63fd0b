"""Talks to an OpenAI-compatible server: sends requests, and reads its health, metrics and description."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tandem.errors import TandemError
from tandem.qualify.reply import Assembler, Call, Fault, Reply, error_message

# Fields that some servers refuse. One that a refusal names is left out from then on.
OPTIONAL_FIELDS = (
    "cache_salt",
    "cache_prompt",
    "chat_template_kwargs",
    "ignore_eos",
    "reasoning_effort",
    "seed",
    "stream_options",
    "top_k",
)
LONG_WAIT = 900.0
"""Seconds allowed for a first token when nothing is known yet of how long it should take."""
LOOKUP_TIMEOUT = 30.0
LONGEST_TOKEN = 256


class Unavailable(TandemError):
    """The server did not answer a look-up."""


class Metrics:
    """A scrape of /metrics."""

    def __init__(self, text: str = "") -> None:
        try:
            self._samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        except ValueError:
            self._samples = []

    def __bool__(self) -> bool:
        return bool(self._samples)

    def total(self, *names: str) -> float | None:
        """Return the sum over the labels of the first of these series that the server has."""
        for name in names:
            if values := [sample.value for sample in self._samples if sample.name == name]:
                return sum(values)
        return None

    def by_label(self, name: str, label: str) -> dict[str, float]:
        sums: dict[str, float] = {}
        for sample in self._samples:
            if sample.name == name and label in sample.labels:
                sums[sample.labels[label]] = sums.get(sample.labels[label], 0.0) + sample.value
        return sums


class Endpoint:
    """Sends requests to one OpenAI-compatible server, and remembers which optional fields the server refuses."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        *,
        clock: Callable[[], float] = time.perf_counter,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self.base = base_url(url)
        self.root = re.sub(r"/v\d+$", "", self.base)
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise TandemError("The API key holds a character that a header cannot carry. Check --api-key.")
        self.secrets = [api_key] if api_key else []
        self.chosen_model = model
        self.model = model or ""
        self.entry: dict[str, Any] = {}
        """The model's entry in /models."""
        self.refused_fields: set[str] = set()
        self.clock = clock
        # A kept connection that the server is just closing would look like a fault, so none is kept.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.AsyncClient(timeout=None, limits=limits, transport=transport, trust_env=False)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator["Endpoint"]:
        async with self.http:
            await self.find_model()
            yield self

    async def find_model(self, timeout: float = LOOKUP_TIMEOUT) -> None:
        response = await self.get(self.base + "/models", timeout)
        if response.status_code in (401, 403):
            cure = "Pass --api-key, or set TANDEM_API_KEY."
            raise Unavailable(f"{self.base} wants a key, or another one (HTTP {response.status_code}). {cure}")
        listed = json_object(response).get("data")
        entries = [e for e in listed if isinstance(e, dict) and "id" in e] if isinstance(listed, list) else []
        if not entries and (self.entry or not self.chosen_model):
            raise Unavailable(
                f"{self.base}/models lists no model (HTTP {response.status_code}). "
                "Give the API's base URL, which ends in /v1 or /v3, or pass --model."
            )
        self.model = self.chosen_model or str(entries[0]["id"])
        self.entry = next((entry for entry in entries if entry["id"] == self.model), {})

    async def get(self, url: str, timeout: float = LOOKUP_TIMEOUT) -> httpx.Response:
        return await self._request("GET", url, None, timeout)

    async def post(self, url: str, body: dict[str, Any], timeout: float) -> httpx.Response:
        return await self._request("POST", url, body, timeout)

    async def _request(self, method: str, url: str, body: dict[str, Any] | None, timeout: float) -> httpx.Response:
        try:
            async with asyncio.timeout(timeout):
                return await self.http.request(method, url, json=body, headers=self._headers)
        except (httpx.HTTPError, TimeoutError) as error:
            reason = str(error) or "no answer in time"
            raise Unavailable(f"Cannot reach {url} ({reason}). Check the URL and that the server is up.") from error

    async def health(self, timeout: float = LOOKUP_TIMEOUT) -> Fault | None:
        """Asks /health, or the list of models where there is no such route."""
        try:
            response = await self.get(self.root + "/health", timeout)
            if response.status_code in (400, 404, 405, 501):
                response = await self.get(self.base + "/models", timeout)
        except Unavailable:
            return Fault("unreachable", "the health check got no answer")
        if response.is_success:
            return None
        return Fault(
            "unhealthy", f"the health check got HTTP {response.status_code}: {error_message(response.content)}"
        )

    async def metrics(self) -> Metrics:
        with contextlib.suppress(Unavailable):
            if (response := await self.get(self.root + "/metrics")).is_success:
                return Metrics(response.text)
        return Metrics()

    def uncached(self, call: Call, salt: str) -> Call:
        """Return the call, amended so that the server reuses only what was computed under this salt."""
        if self.entry.get("owned_by") == "llamacpp":
            call = call.amended(cache_prompt=False)
        return call.amended(cache_salt=salt)

    async def send(self, call: Call, stall: float, first_token: float | None = None) -> Reply:
        """Gives up after `stall` seconds without output. Whatever goes wrong is in the reply's `failure`."""
        while True:
            body = {"model": self.model, "stream": True} | call.body
            if body["stream"]:
                body["stream_options"] = {"include_usage": True}
            body = {key: value for key, value in body.items() if key not in self.refused_fields}
            reply = await self._exchange(call.route, body, stall, first_token or stall)
            if reply.failure is None or reply.status not in (400, 422):
                return reply
            named = {f for f in OPTIONAL_FIELDS if f in body and re.search(rf"\b{f}\b", reply.failure.detail)}
            if not named:
                return reply
            self.refused_fields |= named

    async def _exchange(self, route: str, body: dict[str, Any], stall: float, first_token: float) -> Reply:
        reply = Reply(sent=body, started=self.clock())
        assembler = Assembler(reply, body["stream"])
        try:
            async with (
                asyncio.timeout(first_token) as deadline,
                self.http.stream("POST", self.base + route, json=body, headers=self._headers) as response,
            ):
                reply.status = response.status_code
                if not response.is_success:
                    message = error_message(await response.aread())
                    reply.failure = Fault("server error", f"HTTP {response.status_code}: {message}")
                else:
                    kind = response.headers.get("content-type", "")
                    assembler.streamed = "event-stream" in kind or (body["stream"] and "application/json" not in kind)
                    async for data in response.aiter_bytes():
                        if assembler.feed(data, self.clock()):
                            deadline.reschedule(asyncio.get_running_loop().time() + stall)
                        if assembler.size > LONGEST_TOKEN * (body["max_tokens"] + 256):
                            reply.failure = Fault("server error", "the answer ran on far past max_tokens")
                            break
        except TimeoutError:
            reply.failure = Fault("stall", f"no output for {stall if reply.arrivals else first_token:.3g} s")
        except httpx.HTTPError as error:
            reply.failure = broken_connection(reply, error)
        assembler.finish(self.clock())
        return reply


def broken_connection(reply: Reply, error: httpx.HTTPError) -> Fault:
    if isinstance(error, httpx.ConnectError):
        return Fault("unreachable", "the server takes no connection")
    return Fault("cut stream", f"the connection broke after {len(reply.output)} characters ({type(error).__name__})")


def base_url(text: str) -> str:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL as error:
        raise TandemError(f"{text!r} is not a URL: {error}") from error
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise TandemError(f"{text!r} is not a URL. Give the API's base, as in http://HOST:PORT/v1.")
    if url.userinfo or url.query:
        raise TandemError("The URL holds a password or a query. Give the API's base alone, and a key with --api-key.")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
    return str(url.copy_with(path=path or "/v1", fragment=None))


def json_object(response: httpx.Response) -> dict[str, Any]:
    """Return the response's JSON object, or an empty one."""
    try:
        value = response.json() if response.is_success else None
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
