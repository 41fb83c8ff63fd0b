"""Serves OpenAI's chat completions, and writes their replies."""

import secrets
from functools import partial
from itertools import groupby
from typing import Any

from fastapi import APIRouter, Request, Response

from tandem.api.active_request import ActiveRequest
from tandem.api.bodies import described
from tandem.api.choice import Delta
from tandem.api.openai.chat_request import ChatBatchRequest, ChatFields, ChatRequest, read_batch, read_chat
from tandem.api.openai.common import OpenAIWriter
from tandem.api.openai.content import custom_input
from tandem.api.service import Service, ServiceDep
from tandem.api.streaming import event

router = APIRouter()


class ChatWriter(OpenAIWriter):
    """Writes the replies of /chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatFields, active: ActiveRequest) -> None:
        super().__init__(service, body, active)
        self._calls = [0] * len(active.choices)
        self._custom = {tool.custom.name for tool in body.tools or [] if tool.custom}
        self._echo = ""
        if body.echo and isinstance(body, ChatRequest) and body.messages[-1].role == "assistant":
            content = body.messages[-1].content
            self._echo = content if isinstance(content, str) else ""

    def heartbeat(self) -> bytes:
        index = next((choice.index for choice in self._active.choices if not choice.finish_reason), 0)
        return event(self._chunk([{"index": index, "delta": {}, "logprobs": None, "finish_reason": None}]))

    def _top_level_fields(self, delta: Delta) -> dict[str, Any]:
        return self._prompt_fields(delta)

    def _choice(self, delta: Delta, streaming: bool) -> dict[str, Any] | None:
        if not (delta.events or delta.first or delta.last or delta.logprobs or self._fields.return_token_ids):
            return None
        message = self._message(delta, streaming)
        if not streaming:
            message = {"reasoning": None, "reasoning_content": None, "tool_calls": []} | message
            if not message["content"] and message["tool_calls"]:
                message["content"] = None
            calls = message["tool_calls"]
            # An incomplete call stays a function call, whose open JSON shows that the call is not whole.
            whole = len(calls) - 1 if delta.choice.ends_in_incomplete_call else len(calls)
            calls[:whole] = map(self._in_declared_type, calls[:whole])
        written: dict[str, Any] = {"delta" if streaming else "message": message}
        if delta.logprobs:
            written["logprobs"] = {"content": self._logprobs.for_chat(delta.tokens, delta.logprobs)}
        return written

    def _in_declared_type(self, call: dict[str, Any]) -> dict[str, Any]:
        """Rewrite a call of a custom tool in OpenAI's `custom` form.

        Stream chunks have no such form, so they skip this.
        """
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._custom:
            return call
        return {"id": call["id"], "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}

    def _message(self, delta: Delta, streaming: bool) -> dict[str, Any]:
        """Return the `message` or `delta` object for a choice's output."""
        index = delta.choice.index
        message: dict[str, Any] = {"role": "assistant", "content": self._echo} if delta.first else {}
        calls: list[dict[str, Any]] = []
        for kind, events in groupby(delta.events, key=lambda event: event.kind):
            text = "".join(event.text for event in events)
            if kind == "content":
                message["content"] = message.get("content", "") + text
            elif kind == "reasoning":
                message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + text
            elif kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                if streaming:
                    calls[-1]["index"] = self._calls[index]
                self._calls[index] += 1
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                calls.append({"index": self._calls[index] - 1, "function": {"arguments": text}})
        if calls:
            message["tool_calls"] = calls
        return message


@router.post("/chat/completions", openapi_extra=described(ChatRequest))
async def chat(request: Request, service: ServiceDep) -> Response:
    return await service.answer(request, ChatRequest, lambda body, _: read_chat(body), partial(ChatWriter, service))


@router.post("/chat/completions/batch", openapi_extra=described(ChatBatchRequest))
async def chat_batch(request: Request, service: ServiceDep) -> Response:
    return await service.answer(
        request, ChatBatchRequest, lambda body, _: read_batch(body), partial(ChatWriter, service)
    )
