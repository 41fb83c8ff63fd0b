"""The text of a PDF, read by pypdf in a process of its own.

A small file can keep a parser busy for hours or fill the memory, and a thread could not be stopped. It would also
hold the interpreter lock against every stream.
"""

import contextlib
import io
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from tandem.chat.memory_budget import scratch

MAX_PAGES = 500
TIMEOUT_SECONDS = 20.0
MAX_MEMORY_BYTES = 256 << 20
_POLL_SECONDS = 0.05


def pdf_text(content: bytes, max_characters: int) -> str:
    """Whatever could be read within the limits, and a note about the rest."""
    with scratch(MAX_MEMORY_BYTES, "its PDFs"):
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
    """What the process wrote, and why it was ended, if it was."""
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
                family = [*process.children(), process]  # on Windows, a launcher starts the interpreter
                if time.perf_counter() > deadline:
                    problem = "reading it takes too long"
                elif sum(member.memory_info().rss for member in family) > MAX_MEMORY_BYTES:
                    problem = "reading it takes too much memory"
                for member in family if problem else []:
                    member.kill()
        return exchange.result()[0], problem


def _main(max_pages: int, max_characters: int) -> None:
    """Writes the number of pages and then each page's text, as lines of JSON."""
    from pypdf import PdfReader

    pages = PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages
    print(len(pages), flush=True)
    for page in pages[:max_pages]:
        try:
            text = page.extract_text().strip()[: max_characters + 1]
        except Exception:  # a damaged page fails in any way
            text = "[This page could not be read.]"
        print(json.dumps(text.encode(errors="replace").decode()), flush=True)
        if (max_characters := max_characters - len(text)) < 0:
            break


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
