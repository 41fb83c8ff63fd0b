"""Writes errors in the form that the clients of each API format expect."""

from typing import Any

import msgspec
from starlette.responses import Response

from tandem.errors import RequestError

RETRY_AFTER_SECONDS = 2
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code or error.status}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    if error.status >= 500:
        kind = "overloaded_error" if error.status == 503 else "api_error"
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def error_response(error: RequestError, path: str) -> Response:
    """Return the HTTP response for an error, in the API format of the route at `path`."""
    headers = {}
    if error.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if error.status == 408:  # The rest of the body may never come.
        headers["Connection"] = "close"
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    is_anthropic = path.startswith(("/messages", "/v1/messages", "/v3/messages"))
    content = anthropic_error(error) if is_anthropic else openai_error(error)
    return json_response(content, error.status, headers)
