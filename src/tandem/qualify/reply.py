"""Assembles one request's reply from a stream's events or from a whole response."""

import hashlib
import itertools
import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

CHAT = "/chat/completions"
RAW = "/completions"

FaultKind = Literal[
    "wall",
    "loop",
    "broken text",
    "null content",
    "empty content",
    "one-token answer",
    "stall",
    "cut stream",
    "server error",
    "unreachable",
    "unhealthy",
    "wrong answer",
]


@dataclass(frozen=True)
class Fault:
    """One thing that was wrong with a reply or with the server."""

    kind: FaultKind
    detail: str
    """Holds none of the model's text, so it may be stored for live traffic."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


@dataclass(frozen=True)
class Call:
    """A request to send, with what a right answer to it looks like."""

    name: str
    route: str
    body: dict[str, Any]
    answer: str | None = None
    """A regular expression that a right answer matches, where one is known."""
    wordy: bool = False
    """Whether any sensible answer is longer than a word."""

    def amended(self, **fields: Any) -> "Call":
        return replace(self, body=self.body | fields)


@dataclass
class Reply:
    """A server's answer to one request: its text, its token counts, and when each part arrived."""

    sent: dict[str, Any] = field(default_factory=dict)
    status: int | None = None
    failure: Fault | None = None
    """What went wrong with the exchange itself, whatever the text says."""
    content: str | None = None
    reasoning: str = ""
    tool_calls: dict[int, dict[str, str]] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    margins: list[tuple[str, float]] = field(default_factory=list)
    """Each token, and the lead in log-probability of the best choice there over the second best."""
    started: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each event that carried output arrived."""
    ended: float = 0.0

    @property
    def text(self) -> str:
        return self.content or ""

    @property
    def output(self) -> str:
        """Return all that the model wrote."""
        return self.reasoning + self.text + "".join(c["name"] + c["arguments"] for c in self.tool_calls.values())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.output.encode("utf-8", "surrogatepass")).hexdigest()[:16]

    @property
    def refused(self) -> bool:
        return self.status is not None and (400 <= self.status < 500 or self.status == 501)

    @property
    def first_token_seconds(self) -> float | None:
        return self.arrivals[0] - self.started if self.arrivals else None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second after the first. The count is the server's: an event may carry several tokens."""
        if not self.completion_tokens or len(self.arrivals) < 2 or self.arrivals[-1] <= self.arrivals[0]:
            return None
        return (self.completion_tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


class Assembler:
    """Folds a response's bytes into a Reply. Reads the OpenAI formats, and Messages and Responses for the proxy."""

    def __init__(self, reply: Reply, streamed: bool) -> None:
        self.reply = reply
        self.streamed = streamed
        self.size = 0
        """Characters of output so far."""
        self._pending = b""

    def feed(self, data: bytes, now: float) -> bool:
        """Read more of the response, and return whether these bytes carried output.

        Heartbeats and empty deltas do not.
        """
        before = self.size
        self._pending += data
        if self.streamed:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self._line(line)
        if self.size > before:
            self.reply.arrivals.append(now)
        return self.size > before

    def finish(self, now: float) -> None:
        reply = self.reply
        reply.ended = now
        if reply.failure:
            return
        if not self.streamed:
            self._parse(self._pending)
        elif self._pending.rstrip().endswith(b"}"):
            self._line(self._pending)
        if reply.finish_reason in ("abort", "error"):
            reply.failure = reply.failure or Fault("cut stream", f"the finish reason is {reply.finish_reason}")
        elif reply.finish_reason is None and self.streamed:
            reply.failure = reply.failure or Fault("cut stream", "the stream ended without a finish reason")

    def _line(self, line: bytes) -> None:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        try:
            event = json.loads(data.decode("utf-8", "replace"))
            if event.get("error"):
                self.reply.failure = Fault("server error", error_message(data))
            elif "type" in event or event.get("object") == "response":
                self._typed_event(event)
            else:
                self._openai_event(event)
        except (ValueError, TypeError, AttributeError, LookupError):
            self.reply.failure = Fault("server error", "the response is not in the API's format")

    def _openai_event(self, event: dict[str, Any]) -> None:
        reply = self.reply
        if usage := event.get("usage"):
            reply.prompt_tokens = _count(usage.get("prompt_tokens"))
            reply.completion_tokens = _count(usage.get("completion_tokens"))
            reply.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        if reply.cached_tokens is None:
            reply.cached_tokens = _count((event.get("timings") or {}).get("cache_n"))
        for choice in event.get("choices") or []:
            if choice.get("index"):
                continue
            message = choice.get("delta") or choice.get("message") or {}
            self._add(choice.get("text", message.get("content")))
            self._add(None, message.get("reasoning_content") or message.get("reasoning"))
            for position, call in enumerate(message.get("tool_calls") or []):
                function = call.get("function") or {}
                self._add_call(call.get("index", position), function.get("name"), function.get("arguments"))
            reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
            self._add_margins(choice.get("logprobs") or {})

    def _typed_event(self, event: dict[str, Any]) -> None:
        kind = event.get("type") or "response"
        if kind == "content_block_start":
            self._item(event.get("index", 0), event["content_block"])
        elif kind == "content_block_delta":
            self._add(event["delta"].get("text"), event["delta"].get("thinking"))
            if arguments := event["delta"].get("partial_json"):
                self._add_call(event.get("index", 0), None, arguments)
        elif kind in ("message", "message_delta"):
            for index, block in enumerate(event.get("content") or []):
                self._item(index, block)
            reason = event.get("delta", event).get("stop_reason")
            self.reply.finish_reason = "length" if reason == "max_tokens" else reason
        elif kind == "response.output_text.delta":
            self._add(event["delta"])
        elif kind.startswith("response.reasoning") and kind.endswith(".delta"):
            self._add(None, event["delta"])
        elif kind.startswith("response.") and kind.endswith(".delta"):
            self._add_call(event.get("output_index", 0), None, event["delta"])
        elif kind in ("response", "response.completed", "response.incomplete", "response.failed"):
            response = event.get("response", event)
            for index, item in enumerate([] if self.size else response.get("output") or []):
                self._item(index, item)
            self.reply.finish_reason = {"incomplete": "length", "failed": "error"}.get(response.get("status"), "stop")

    def _item(self, index: int, item: dict[str, Any]) -> None:
        if "name" in item:
            self._add_call(index, item["name"], item.get("arguments"))
        elif item.get("type") in ("reasoning_text", "summary_text"):
            self._add(None, item["text"])
        else:
            self._add(item.get("text"), item.get("thinking"))
            for part in item.get("content") or item.get("summary") or []:
                self._item(index, part)

    def _add(self, content: str | None, reasoning: str | None = None) -> None:
        if content is not None:
            self.reply.content = self.reply.text + content
        self.reply.reasoning += reasoning or ""
        self.size += len(content or "") + len(reasoning or "")

    def _add_call(self, index: int, name: str | None, arguments: str | None) -> None:
        call = self.reply.tool_calls.setdefault(index, {"name": "", "arguments": ""})
        call["name"] += name or ""
        call["arguments"] += arguments or ""
        self.size += len(name or "") + len(arguments or "")

    def _add_margins(self, logprobs: dict[str, Any]) -> None:
        rows = [
            (e["token"], [t["logprob"] for t in e.get("top_logprobs") or []]) for e in logprobs.get("content") or []
        ]
        for token, top in zip(logprobs.get("tokens") or [], logprobs.get("top_logprobs") or [], strict=False):
            rows.append((token, list((top or {}).values())))
        for token, values in rows:
            best = sorted((value for value in values if value is not None), reverse=True)
            self.reply.margins.append((token, best[0] - best[1] if len(best) > 1 else float("inf")))


def error_message(body: bytes) -> str:
    """Return the message in an error response, on one line."""
    message: Any = body.decode("utf-8", "replace")
    try:
        message = json.loads(message)
    except ValueError:
        pass
    else:
        for key in ("error", "detail", "message"):
            message = message.get(key, message) if isinstance(message, dict) else message
    return " ".join(str(message).split())[:300]


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) else None
