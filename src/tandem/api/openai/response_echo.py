"""Repeats a request's settings in a reply of the Responses API.

Clients that validate replies require every one of these fields, so each has a value even if the request left it out.
"""

from typing import Any

from tandem.api.openai.responses_request import ResponsesRequest
from tandem.contracts.request import Sampling


def echoed_fields(body: ResponsesRequest, sampling: Sampling) -> dict[str, Any]:
    """Return the fields of a response that show the settings with which it was generated."""
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_logprobs": body.top_logprobs or 0,
        "tools": [_tool(tool) for tool in body.tools or []],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "max_tool_calls": body.max_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": body.reasoning.summary} if body.reasoning else None,
        "text": {"format": _text_format(body)},
        "truncation": "disabled",
        "store": body.store is not False,
        "background": False,
        "service_tier": "default",
        "metadata": body.metadata or {},
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "user": body.user,
    }


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("type") != "function":
        return given
    return {"description": None, "parameters": None} | given | {"strict": bool(given.get("strict"))}


def _text_format(body: ResponsesRequest) -> dict[str, Any]:
    given = body.text.format if body.text else None
    if given is None:
        return {"type": "text"}
    if given.type != "json_schema":
        return {"type": given.type}
    return {
        "type": "json_schema",
        "name": given.name or "response",
        "description": given.description,
        "schema": given.json_schema.schema if given.json_schema else given.schema,
        "strict": True,  # A grammar always enforces the schema.
    }
