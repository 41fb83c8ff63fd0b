"""Refuses the requests that foreign web pages make through the user's browser.

A page has two ways to reach a server on the user's machine. The page can send a request across origins, and the browser
then names the page in `Origin`. Or the page can point its own DNS name at 127.0.0.1 (DNS rebinding), and the browser
then sends that name in `Host`.
"""

import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.api.errors import error_response
from tandem.api.refusal_log import RefusalLog
from tandem.errors import RequestError
from tandem.host_names import cannot_be_rebound, host_name
from tandem.settings import ServerSettings


class RefuseForeignPages:
    """ASGI middleware that answers 403 to a foreign `Origin` or `Host`, on every path."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, refusals: RefusalLog) -> None:
        self._app = app
        self._refusals = refusals
        self._origins = settings.allowed_origins
        self._hosts = {host_name(host) for host in (settings.host, *settings.allowed_hosts)}
        # A key already stops a rebound page. A server on the network has names that we cannot know.
        self._checks_host = not settings.api_keys and "*" not in self._hosts and _is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(Headers(scope=scope)) if scope["type"] == "http" else None
        if problem is None:
            await self._app(scope, receive, send)
            return
        error = RequestError(problem, status=403)
        self._refusals.refused(scope["path"], error)
        await error_response(error, scope["path"])(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        """Return why a request with these headers is refused, or None."""
        name = host_name(headers.get("host", "localhost"))
        if self._checks_host and not (name in self._hosts or cannot_be_rebound(name)):
            return (
                f"This server has no API key, so it does not answer to the name `{name[:100]}`. "
                "If that name is yours, add it to --allowed-hosts, or set --api-key."
            )
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins or _is_own_origin(origin, headers):
            return None
        return f"Pages from `{origin[:100]}` may not call this server. If you trust them, add it to --allowed-origins."


def _is_own_origin(origin: str, headers: Headers) -> bool:
    """Tell whether the calling page came from this server, directly or through a proxy.

    A foreign page cannot forge these headers. Only the browser sets the first two, and the third needs a preflight.
    """
    site = headers.get("sec-fetch-site")  # Browsers send this header only over HTTPS and to localhost.
    if site in ("same-origin", "same-site", "cross-site"):
        return site == "same-origin"
    authority = origin.lower().partition("://")[2]
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    # nginx's `$host` leaves out the port.
    return bool(authority) and any(host.strip().lower() in (authority, host_name(authority)) for host in hosts if host)


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
