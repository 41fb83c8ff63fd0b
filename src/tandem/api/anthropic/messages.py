"""Serves Anthropic's Messages API, and writes its replies."""

import secrets
from itertools import groupby
from typing import Any

from fastapi import APIRouter, Request, Response

from tandem.api import usage
from tandem.api.active_request import ActiveRequest
from tandem.api.anthropic.messages_request import MessagesRequest, read_messages
from tandem.api.bodies import described
from tandem.api.choice import Delta
from tandem.api.errors import anthropic_error, json_response
from tandem.api.service import ServiceDep
from tandem.api.streaming import event
from tandem.chat.conversation import read_arguments
from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError

_SIGNATURE = "tandem"
"""The signature of every thinking block. Clients drop a block without one, and we never check it."""
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}

router = APIRouter()


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


class MessagesWriter:
    """Writes the replies of /messages.

    The output is a list of content blocks, of which only the last can be open. A whole reply is built in the same way
    as a stream, and its events are discarded.
    """

    def __init__(self, body: MessagesRequest, active: ActiveRequest) -> None:
        self._active = active
        self._model = body.model or active.model
        self._started = False
        self._blocks: list[dict[str, Any]] = []
        self._open: str | None = None
        """The kind of output event that the open block is built from, or None if no block is open."""
        self._texts: list[str] = []

    def write(self, delta: Delta) -> bytes:
        events = [self._start()]
        for kind, run in groupby(delta.events, key=lambda event: event.kind):
            text = "".join(event.text for event in run)
            if kind != self._open:
                events.append(self._end_block())
            if kind == "call":
                block = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": text, "input": {}}
                events.append(self._start_block("arguments", block))
            elif kind != "call_end":
                if self._open is None and kind == "reasoning":
                    events.append(self._start_block(kind, {"type": "thinking", "thinking": "", "signature": ""}))
                elif self._open is None:
                    events.append(self._start_block(kind, {"type": "text", "text": ""}))
                self._texts.append(text)
                events.append(self._block_delta(*_DELTAS[kind], text))
        return b"".join(events)

    def heartbeat(self) -> bytes:
        return self._start() + _event("ping")

    def close(self) -> bytes:
        totals = _event("message_delta", delta=self._ending(), usage=self._usage(), **usage.timings(self._active))
        return self._end_block() + totals + _event("message_stop")

    def fail(self, error: RequestError) -> bytes:
        return event(anthropic_error(error), "error")

    def whole(self, answers: list[Delta]) -> dict[str, Any]:
        self.write(answers[0])
        self._end_block()
        if answers[0].choice.ends_in_incomplete_call:
            self._blocks.pop()  # `input` is an object, so the call would look whole
        return self._message() | {"content": self._blocks} | self._ending() | usage.timings(self._active)

    def _start(self) -> bytes:
        """Return `message_start`, once.

        We send it as late as possible: the cached count is known only at the first token.
        """
        if self._started:
            return b""
        self._started = True
        return _event("message_start", message=self._message() | {"usage": self._usage() | {"output_tokens": 0}})

    def _message(self) -> dict[str, Any]:
        return {
            "id": f"msg_{self._active.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> dict[str, int]:
        active = self._active
        return {
            "input_tokens": active.prompt_tokens - active.cached_tokens,
            "cache_read_input_tokens": active.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": active.generated,
        }

    def _ending(self) -> dict[str, Any]:
        choice = self._active.choices[0]
        if choice.ends_in_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if choice.reached_context_end:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        if choice.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _start_block(self, event_kind: str, block: dict[str, Any]) -> bytes:
        self._blocks.append(block)
        self._open, self._texts = event_kind, []
        return _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, field: text})

    def _end_block(self) -> bytes:
        if self._open is None:
            return b""
        block, text, signature = self._blocks[-1], "".join(self._texts), b""
        if self._open == "reasoning":
            block |= {"thinking": text, "signature": _SIGNATURE}
            signature = self._block_delta("signature_delta", "signature", _SIGNATURE)
        elif self._open == "content":
            block["text"] = text
        else:
            block["input"] = read_arguments(text)
        self._open = None
        return signature + _event("content_block_stop", index=len(self._blocks) - 1)


@router.post("/messages", openapi_extra=described(MessagesRequest))
async def create_message(request: Request, service: ServiceDep) -> Response:
    return await service.answer(
        request, MessagesRequest, lambda body, _: read_messages(body, service.names), MessagesWriter
    )


@router.post("/messages/count_tokens", openapi_extra=described(MessagesRequest))
async def count_tokens(request: Request, service: ServiceDep) -> Response:
    def count(body: MessagesRequest, charge: Charge) -> Response:
        generate = read_messages(body, service.names)
        service.model_name(generate.fields.model)
        tokens = service.preprocessor.count(generate.prompts[0], generate.fields, charge, add_special_tokens=False)
        return json_response({"input_tokens": len(tokens)})

    return await service.with_body(request, MessagesRequest, count)
