"""Checks the API key of each request."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.api.errors import error_response
from tandem.api.page import PAGE_FILES
from tandem.api.refusal_log import RefusalLog
from tandem.errors import RequestError
from tandem.settings import ServerSettings


class RequireKey:
    """ASGI middleware that refuses requests without a valid key. It guards every path but a few open ones."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, refusals: RefusalLog) -> None:
        self._app = app
        self._refusals = refusals
        # We compare digests, so that the time of a comparison does not reveal a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]
        self._open_paths = {*PAGE_FILES, "/health", "/ping"}
        if not settings.protect_metrics:
            self._open_paths.add("/metrics")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        error = RequestError(message, status=401, code="invalid_api_key")
        self._refusals.refused(scope["path"], error)
        await error_response(error, scope["path"])(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        digests = [hashlib.sha256(key).digest() for key in offered if key]
        # Every pair is compared, so that the time does not reveal which key matched.
        matches = [hmac.compare_digest(digest, known) for digest in digests for known in self._digests]
        return any(matches)
