"""Receives a request's body within limits on its size and its speed.

A body in memory is charged to the budget, where a large body makes other large requests wait. So a large body that
arrives slowly moves to a temporary file, and is charged only when it is whole.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator

from fastapi import Request

from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError

MAX_BODY_BYTES = 100 << 20
STALL_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 64 << 10
MAX_FILES = 16
"""The most uploads in temporary files at once, which limits their disk space. Further uploads stay in memory."""
SLOW_SECONDS = 0.5
"""An upload is slow once the server has waited this long for its bytes. Waiting for memory does not count."""
_LARGE_BYTES = 1 << 20
_PURPOSE = "its body"


class Uploads:
    """Receives the bodies of all requests. Only the event loop may call it."""

    def __init__(self) -> None:
        self._files = asyncio.Semaphore(MAX_FILES)

    async def receive(self, request: Request, charge: Charge) -> bytearray:
        """Read the body, and add its length to `charge`. While the request waits for memory, TCP pauses the client."""
        # A browser lets any web page post a form or plain text to us. It posts JSON only after a CORS preflight.
        if "origin" in request.headers and "json" not in request.headers.get("content-type", "").partition(";")[0]:
            raise RequestError("Send the body with `Content-Type: application/json`.", status=415)
        length = request.headers.get("content-length", "")
        declared = int(length) if length.isdecimal() else 0
        _check_length(declared)
        body = bytearray()
        chunks = _chunks(request)
        async for chunk, seconds_waited in chunks:
            needed = max(declared, len(body) + len(chunk))
            is_large = needed > _LARGE_BYTES or charge.in_large_pool
            if seconds_waited > SLOW_SECONDS and is_large and not self._files.locked():
                body += chunk
                async with self._files:
                    await _finish_in_file(body, chunks, charge)
                break
            if needed > charge.size:
                await charge.add_async(needed - charge.size, _PURPOSE)
            body += chunk
        return body


async def _chunks(request: Request) -> AsyncIterator[tuple[bytes, float]]:
    """Yield each chunk of the body, with the time spent waiting for the client so far.

    An empty chunk reports a pause in the upload. Raises a 408 if the upload stops or is too slow.
    """
    clock = asyncio.get_running_loop().time
    received, waited, silent = 0, 0.0, 0.0
    while True:
        since = clock()
        try:
            async with asyncio.timeout(SLOW_SECONDS):
                message = await request.receive()
        except TimeoutError:
            message = {"type": "http.request", "more_body": True}
        if message["type"] == "http.disconnect":
            raise RequestError("The connection closed before the body was whole.")
        chunk = message.get("body", b"")
        received += len(chunk)
        waited += clock() - since
        silent = 0.0 if chunk else silent + clock() - since
        _check_length(received)
        if silent > STALL_SECONDS or waited > STALL_SECONDS + received / MIN_BYTES_PER_SECOND:
            raise RequestError("The request body stalled or came too slowly. Send it again.", status=408)
        yield chunk, waited
        if not message.get("more_body"):
            return


async def _finish_in_file(body: bytearray, chunks: AsyncIterator[tuple[bytes, float]], charge: Charge) -> None:
    """Append the remaining chunks to `body`. Until the last chunk, a file holds the body and nothing is charged."""
    try:
        with tempfile.TemporaryFile(prefix="tandem-") as file:
            await asyncio.to_thread(file.write, body)
            body.clear()
            charge.reset()
            async for chunk, _ in chunks:
                await asyncio.to_thread(file.write, chunk)
            await charge.add_async(file.tell(), _PURPOSE)
            file.seek(0)
            while chunk := await asyncio.to_thread(file.read, _LARGE_BYTES):
                body += chunk
    except OSError as error:
        message = f"The server cannot keep a slow upload in its temporary folder ({error.strerror}). Free some space."
        raise RequestError(message, status=503) from error


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise RequestError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)
