"""Serves OpenAI's Responses API, and writes its replies."""

import time
from functools import partial
from itertools import groupby
from typing import Any

from fastapi import APIRouter, Request, Response

from tandem.api import usage
from tandem.api.active_request import ActiveRequest
from tandem.api.bodies import described
from tandem.api.choice import Delta
from tandem.api.errors import json_response
from tandem.api.logprobs import LogprobWriter
from tandem.api.openai.response_echo import echoed_fields
from tandem.api.openai.response_items import Event, FunctionCallItem, Item, MessageItem, ReasoningItem, call_item
from tandem.api.openai.response_tools import DeclaredTools
from tandem.api.openai.responses_request import ResponsesRequest, read_responses
from tandem.api.service import Service, ServiceDep
from tandem.api.streaming import event
from tandem.errors import RequestError

router = APIRouter()


class ResponsesWriter:
    """Writes the replies of /responses, and stores each finished response.

    The output is a list of items, of which only the last can be open. A whole reply is built in the same way as a
    stream, and its events are discarded.
    """

    def __init__(self, service: Service, tools: DeclaredTools, body: ResponsesRequest, active: ActiveRequest) -> None:
        self._body = body
        self._active = active
        self._store = service.responses
        self._logprobs = LogprobWriter(service.preprocessor.tokenizer)
        self._declared = tools.by_name
        self._sequence = 0
        self._output: list[dict[str, Any]] = []
        self._open: Item | None = None
        self._tokens_seen = 0
        self._scores: list[Any] = []
        """The log probabilities of answer tokens whose text has not been sent yet."""

    def write(self, delta: Delta) -> bytes:
        events = [self._start()]
        self._keep_scores(delta)
        for kind, run in groupby(delta.events, key=lambda event: event.kind):
            text = "".join(event.text for event in run)
            if self._open and kind != self._open.event_kind:
                events.append(self._end_item("completed"))
            if kind == "call":
                events.append(self._start_item(call_item(text, self._declared.get(text))))
            elif kind != "call_end":
                if self._open is None:
                    events.append(self._start_item(self._reasoning_item() if kind == "reasoning" else MessageItem()))
                events.append(self._add(text))
        return b"".join(events)

    def heartbeat(self) -> bytes:
        """Return a real event. Codex times out on a stream that sends only comments."""
        return self._start() or self._event("in_progress", response=self._response("in_progress"))

    def close(self) -> bytes:
        last_item, response = self._finish()
        return last_item + self._event(response["status"], response=response)

    def fail(self, error: RequestError) -> bytes:
        problem = {"error": {"code": "server_error", "message": str(error)}}
        return self._start() + self._event("failed", response=self._response("failed") | problem)

    def whole(self, answers: list[Delta]) -> dict[str, Any]:
        self.write(answers[0])
        return self._finish()[1]

    def _reasoning_item(self) -> ReasoningItem:
        body = self._body
        return ReasoningItem(
            packed="reasoning.encrypted_content" in (body.include or []),
            summarized=body.reasoning is not None and body.reasoning.summary not in (None, "none"),
        )

    def _keep_scores(self, delta: Delta) -> None:
        if delta.logprobs:
            reasoning_tokens = max(0, delta.choice.reasoning_tokens - self._tokens_seen)
            self._scores += self._logprobs.for_chat(delta.tokens[reasoning_tokens:], delta.logprobs[reasoning_tokens:])
            self._tokens_seen += len(delta.tokens)

    def _add(self, text: str) -> bytes:
        if isinstance(self._open, MessageItem):
            scores, self._scores = self._scores, []
            return self._item_events(self._open.add(text, scores))
        return self._item_events(self._open.add(text)) if self._open else b""

    def _finish(self) -> tuple[bytes, dict[str, Any]]:
        """End the last item and store the response. Returns that item's last events, and the response."""
        active = self._active
        if active.choices[0].ends_in_incomplete_call:
            self._abandon_call()
        last_item = self._end_item("completed" if active.choices[0].finish_reason == "stop" else "incomplete")
        response = self._ended_response() | usage.timings(active)
        response |= {
            "output": self._output,
            "usage": {
                "input_tokens": active.prompt_tokens,
                "input_tokens_details": {"cached_tokens": active.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": active.generated,
                "output_tokens_details": {"reasoning_tokens": active.reasoning_tokens},
                "total_tokens": active.prompt_tokens + active.generated,
            },
        }
        if response["store"]:
            self._store.save(response, list(self._body.input or []))
        return last_item, response

    def _ended_response(self) -> dict[str, Any]:
        """Return the response with the fields that tell why the answer ended."""
        choice = self._active.choices[0]
        if choice.finish_reason == "stop":
            return self._response("completed") | {"completed_at": int(time.time())}
        if not choice.reached_context_end:
            return self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        # This code makes an agent shorten its history. After `incomplete`, Codex would send the same request again.
        message = (
            f"This model's maximum context length is {choice.prompt_tokens + choice.generated} tokens. "
            f"The answer reached it after {choice.generated} tokens. Shorten the input."
        )
        return self._response("failed") | {"error": {"code": "context_length_exceeded", "message": message}}

    def _response(self, status: str) -> dict[str, Any]:
        return {
            "id": f"resp_{self._active.id}",
            "object": "response",
            "created_at": self._active.created,
            "completed_at": None,
            "model": self._active.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echoed_fields(self._body, self._active.choices[0].choice_request.request.sampling),
        }

    def _start(self) -> bytes:
        """Return the events that open the stream, or nothing if they were already sent."""
        if self._sequence:
            return b""
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _start_item(self, item: Item) -> bytes:
        self._open = item
        added = self._event("output_item.added", output_index=len(self._output), item=item.fields)
        return added + self._item_events(item.start())

    def _end_item(self, status: str) -> bytes:
        if self._open is None:
            return b""
        events = self._item_events(self._open.end())
        done = self._open.fields | {"status": status}
        events += self._event("output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)
        self._open = None
        return events

    def _abandon_call(self) -> None:
        """End an incomplete call without its `done` events, because clients run a call when its item is done.

        Only a function call stays in the output. Its open JSON shows that it is not whole, which other kinds cannot.
        """
        if isinstance(self._open, FunctionCallItem):
            self._open.end()
            self._output.append(self._open.fields | {"status": "incomplete"})
        self._open = None

    def _item_events(self, events: list[Event]) -> bytes:
        assert self._open is not None
        location = {"item_id": self._open.fields["id"], "output_index": len(self._output)}
        return b"".join(self._event(kind, **location, **fields) for kind, fields in events)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": self._sequence - 1, **fields}, name)


@router.post("/responses", openapi_extra=described(ResponsesRequest))
async def create_response(request: Request, service: ServiceDep) -> Response:
    tools = DeclaredTools()
    read = partial(read_responses, service.responses, tools)
    return await service.answer(request, ResponsesRequest, read, partial(ResponsesWriter, service, tools))


@router.get("/responses/{response_id}")
async def get_response(response_id: str, service: ServiceDep) -> Response:
    return Response(service.responses.encoded_response(response_id), media_type="application/json")


@router.delete("/responses/{response_id}")
async def delete_response(response_id: str, service: ServiceDep) -> Response:
    service.responses.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.post("/responses/{response_id}/cancel")
async def cancel_response(response_id: str, service: ServiceDep) -> Response:
    service.responses.response(response_id)
    raise RequestError("The response has ended. To cancel one that is under way, close its connection.")
