"""Fetches an image's file from its URL. Hosts and folders are refused unless the operator has allowed them."""

import asyncio
import base64
import re
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import httpx

from tandem import __version__
from tandem.errors import RequestError
from tandem.settings import ServerSettings

MAX_IMAGE_BYTES = 32 * 2**20
FETCH_SECONDS = 10.0
MAX_REDIRECTS = 5
VIDEO_REFUSAL = "Video is not supported. Send frames as images."


def fetching_bytes(url: str) -> int:
    """Return the most memory that fetching the image at `url` can take."""
    return 4 * len(url) if _scheme(url) == "data" else 2 * MAX_IMAGE_BYTES


def fetch_image_bytes(url: str, settings: ServerSettings) -> bytes:
    """Return the content of the image's file. The call blocks, so it must not run on an event loop's thread."""
    scheme = _scheme(url)
    if scheme == "data":
        _check_size(len(url) * 2 // 3 - 256)  # Leaves room for line breaks; the exact size is checked later.
        return _decode_data_url(url.strip())
    if scheme in ("http", "https"):
        return asyncio.run(_download(url.strip(), settings.allowed_media_domains))
    if scheme == "file":
        return _read_file(url.strip(), settings.allowed_local_media_path)
    raise RequestError("An image's URL must start with data:, http://, https:// or file://.")


def _scheme(url: str) -> str:
    return url.lstrip()[:8].partition(":")[0].lower()


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise RequestError(f"An image's file may be at most {MAX_IMAGE_BYTES // 2**20} MiB. Send a smaller one.")


def _decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if header.lower().startswith("data:video/"):
        raise RequestError(VIDEO_REFUSAL)
    if not comma:
        raise RequestError("An image's data: URL must look like data:image/png;base64,DATA.")
    try:
        content = _unquote(payload)
        del payload
        if header.lower().rstrip().endswith(";base64"):
            content = content.translate(bytes.maketrans(b"-_", b"+/"), delete=b" \t\r\n").rstrip(b"=")
            content += b"=" * (-len(content) % 4)
            content = base64.b64decode(content, validate=True)
    except ValueError as error:
        raise RequestError("An image's data: URL does not hold valid base64.") from error
    _check_size(len(content))
    return content


def _unquote(payload: str) -> bytes:
    """Decode percent escapes, a piece at a time.

    The library makes an object for each escape, which takes much memory.
    """
    pieces, start = [], 0
    while start < len(payload):
        end = start + (1 << 16)
        if (escape := payload.find("%", end - 2, end)) >= 0:
            end = escape
        pieces.append(unquote_to_bytes(payload[start:end]))
        start = end
    return b"".join(pieces)


def _read_file(url: str, allowed_folder: str | None) -> bytes:
    if not allowed_folder:
        raise RequestError("file:// images are off. Send a data: URL, or start with --allowed-local-media-path.")
    # Every failure gets the same error, so that a client cannot learn which files exist.
    refusal = RequestError("The image is not a readable file under --allowed-local-media-path.")
    try:
        parts = urlsplit(url)
        name = url2pathname(parts.path)
        # On Windows, merely resolving a network path would contact that host.
        if parts.netloc not in ("", "localhost") or re.match(r"[/\\]{2}", name) or not Path(name).is_absolute():
            raise refusal
        path = Path(name).resolve()
        if not path.is_relative_to(Path(allowed_folder).expanduser().resolve()) or not path.is_file():
            raise refusal
        _check_size(size := path.stat().st_size)
        with path.open("rb") as file:
            return file.read(size)
    except (OSError, ValueError, RuntimeError) as error:
        raise refusal from error


def _check_allowed(url: httpx.URL, domains: tuple[str, ...]) -> None:
    host = url.host.rstrip(".")
    port = url.port or (443 if url.scheme == "https" else 80)
    for given in domains:
        domain = given.lower().rstrip(".")
        listed = domain in (host, f"{host}:{port}") or (domain.startswith("*.") and host.endswith(domain[1:]))
        if listed and url.scheme in ("http", "https"):
            return
    raise RequestError(
        f"Images may not be fetched from {host[:255]!r}. Send a data: URL, or add the host to --allowed-media-domains."
    )


async def _download(address: str, domains: tuple[str, ...]) -> bytes:
    """Download a file, and check the host of every redirect.

    The function is async so that one deadline covers the whole download. A socket's timeout restarts with each byte.
    """
    headers = {"Accept-Encoding": "identity", "User-Agent": f"tandem/{__version__}"}
    try:
        url = httpx.URL(address)
        _check_allowed(url, domains)
        async with asyncio.timeout(FETCH_SECONDS), httpx.AsyncClient(headers=headers, timeout=None) as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if response.next_request is None:
                        return await _read_body(response)
                    url = response.next_request.url
                _check_allowed(url, domains)
    except TimeoutError as error:
        raise RequestError(f"Fetching an image took more than {FETCH_SECONDS:g} s. Send a data: URL.") from error
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError, ExceptionGroup) as error:
        raise RequestError(f"An image could not be fetched ({type(error).__name__}). Check its URL.") from error
    raise RequestError(f"An image's URL redirects more than {MAX_REDIRECTS} times.")


async def _read_body(response: httpx.Response) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"An image could not be fetched: {response.url.host} answered {response.status_code}.")
    if response.headers.get("content-type", "").startswith("video/"):
        raise RequestError(VIDEO_REFUSAL)
    _check_size(int(response.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in response.aiter_raw():  # Raw: a compressed body could grow without bound.
        body += chunk
        _check_size(len(body))
    return bytes(body)
