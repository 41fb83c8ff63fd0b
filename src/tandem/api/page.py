"""Serves the web page at `/` and its files. They need no API key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

_FOLDER = Path(__file__).parent / "static"
# We do not use `mimetypes`. On Windows it reads the registry, which often lists scripts as text/plain.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE_FILES = {"/": _FOLDER / "index.html"} | {
    f"/static/{path.name}": path for path in _FOLDER.iterdir() if path.suffix in (".css", ".js")
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}

router = APIRouter()


async def _page_file(request: Request) -> Response:
    path = PAGE_FILES[request.scope["route"].path]
    return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


for _route in PAGE_FILES:
    router.add_api_route(_route, _page_file, include_in_schema=False)
