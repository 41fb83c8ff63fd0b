"""Extracts the text of a PDF with pypdf, in a separate process.

The process has limits on its time and memory. A thread would have none, and would hold the GIL, which stalls streams.
"""

import io
import json
import sys

from tandem.chat.bounded_process import read_input, run_bounded

MAX_PAGES = 500
TIMEOUT_SECONDS = 20.0
MAX_MEMORY_BYTES = 256 << 20
_PROBLEMS = {"time": "reading it takes too long", "memory": "reading it takes too much memory", None: None}


def pdf_text(content: bytes, max_characters: int) -> str:
    """Return the text that could be read within the limits, with a note about any text that was left out."""
    arguments = [__name__, str(MAX_PAGES), str(max_characters)]
    output, exceeded = run_bounded(arguments, content, seconds=TIMEOUT_SECONDS, memory_bytes=MAX_MEMORY_BYTES)
    problem = _PROBLEMS[exceeded]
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


def _main(max_pages: int, max_characters: int) -> None:
    """Read a PDF from stdin. Write the number of pages and then each page's text, as lines of JSON."""
    from pypdf import PdfReader

    pages = PdfReader(io.BytesIO(read_input())).pages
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
