"""Extracts the text of a PDF with pypdf, in a separate process.

A small file can keep a parser busy for hours or fill the memory. A process can be killed, and a thread cannot. A thread
would also hold the GIL, which stalls every stream.
"""

import contextlib
import io
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

MAX_PAGES = 500
TIMEOUT_SECONDS = 20.0
MAX_MEMORY_BYTES = 256 << 20
_POLL_SECONDS = 0.05


def pdf_text(content: bytes, max_characters: int) -> str:
    """Return the text that could be read within the limits, with a note about any text that was left out."""
    output, problem = _run(content, max_characters)
    lines = output.split(b"\n")[:-1]
    if not lines:
        return f"[This PDF could not be read: {problem or 'it is damaged, or needs a password'}.]"
    total, *pages = map(json.loads, lines)
    if len(pages) == total and not any(pages):
        return "[This PDF holds no text. Its pages may be scans, which can be sent as images.]"
    text = "\n\n".join(f"[Page {number}]\n{page}" for number, page in enumerate(pages, 1))
    if len(pages) < total or len(text) > max_characters:
        cause = problem or "it is too long"
        return f"{text[:max_characters]}\n\n[The rest of this PDF of {total} pages was left out: {cause}.]"
    return text


def _run(content: bytes, max_characters: int) -> tuple[bytes, str | None]:
    """Run the reading process. Returns its output, and the reason why it was killed, or None."""
    command = [sys.executable, "-P", "-m", __name__, str(MAX_PAGES), str(max_characters)]
    deadline = time.perf_counter() + TIMEOUT_SECONDS
    problem = None
    with (
        psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        exchange = thread.submit(process.communicate, content)
        while not wait([exchange], _POLL_SECONDS).done:
            with contextlib.suppress(psutil.Error):
                family = [*process.children(), process]  # On Windows, a launcher starts the interpreter.
                if time.perf_counter() > deadline:
                    problem = "reading it takes too long"
                elif sum(member.memory_info().rss for member in family) > MAX_MEMORY_BYTES:
                    problem = "reading it takes too much memory"
                if problem:
                    for member in family:
                        member.kill()
        return exchange.result()[0], problem


def _main(max_pages: int, max_characters: int) -> None:
    """Read a PDF from stdin. Write the number of pages and then each page's text, as lines of JSON."""
    from pypdf import PdfReader

    pages = PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages
    print(len(pages), flush=True)
    for page in pages[:max_pages]:
        try:
            text = page.extract_text().strip()[: max_characters + 1]
        except Exception:  # A damaged page can raise any type of error.
            text = "[This page could not be read.]"
        print(json.dumps(text.encode(errors="replace").decode()), flush=True)
        max_characters -= len(text)
        if max_characters < 0:
            break


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
