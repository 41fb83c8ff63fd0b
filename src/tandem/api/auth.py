"""The API key."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.api.errors import error_response
from tandem.api.page import PAGE_FILES
from tandem.api.refusal_log import RefusalLog
from tandem.errors import RequestError
from tandem.settings import ServerSettings


class RequireKey:
    """Guards every path, known or not, but the few that are listed as open."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, refusals: RefusalLog) -> None:
        self._app = app
        self._refusals = refusals
        # Digests are compared, so that not even a key's length shows in the time taken.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]
        self._open_paths = {*PAGE_FILES, "/health", "/ping"} | (set() if settings.protect_metrics else {"/metrics"})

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
        return sum(hmac.compare_digest(digest, known) for digest in digests for known in self._digests) > 0
