"""Defines a report's blocks, and renders them. Every string is data, so each renderer escapes all strings."""

import html
import re
from dataclasses import dataclass
from importlib import resources

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tandem.qualify.reports.plot import Plot, svg

_COLOURS = {"PASS": "green", "FAIL": "red", "NOT RUN": "yellow", "UNFINISHED": "yellow"}


@dataclass(frozen=True)
class Heading:
    """A section's title in a report."""

    text: str


@dataclass(frozen=True)
class Table:
    """A table in a report. Every row has one cell for each column."""

    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Code:
    """Text that a report shows unchanged, in a fixed-width font."""

    text: str


Block = str | Heading | Table | Code | Plot


@dataclass(frozen=True)
class Document:
    """A report as a list of blocks, ready to be written for a terminal, as Markdown or as HTML."""

    title: str
    summary: list[Block]
    """What the terminal shows too."""
    details: list[Block]


def printable(text: str) -> str:
    """Control characters and lone surrogates spelled out, so that they cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def to_markdown(document: Document) -> str:
    parts = [f"# {_markdown(document.title)}"]
    for block in (*document.summary, *document.details):
        match block:
            case str():
                parts.append(_markdown(block))
            case Heading():
                parts.append(f"## {_markdown(block.text)}")
            case Table():
                lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in (block.columns, *block.rows)]
                parts.append("\n".join([lines[0], "|" + "---|" * len(block.columns), *lines[1:]]))
            case Code():
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
                parts.append(f"{fence}sh\n{printable(block.text).rstrip()}\n{fence}")
    return "\n\n".join(parts) + "\n"


def to_html(document: Document) -> str:
    parts = [f"<h1>{_html(document.title)}</h1>"]
    for block in (*document.summary, *document.details):
        match block:
            case str():
                parts.append(f"<p>{_html(block)}</p>")
            case Heading():
                parts.append(f"<h2>{_html(block.text)}</h2>")
            case Table():
                head = "".join(f"<th>{_html(column)}</th>" for column in block.columns)
                body = "".join(f"<tr>{''.join(map(_html_cell, row))}</tr>\n" for row in block.rows)
                parts.append(f'<div class="table"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>')
            case Code():
                parts.append(f"<pre>{_html(block.text)}</pre>")
            case Plot() if any(block.series.values()):
                parts.append(f"<figure><figcaption>{_html(block.title)}</figcaption>{svg(block)}</figure>")
    style = resources.files("tandem.qualify").joinpath("report.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f"<title>{_html(document.title)}</title>\n<style>\n{style}</style></head>\n<body><main>\n"
        + "\n".join(parts)
        + "\n</main></body></html>\n"
    )


def show(document: Document, console: Console) -> None:
    for block in document.summary:
        match block:
            case str():
                console.print(Text(printable(block)), soft_wrap=True)
            case Heading():
                console.print(Text("\n" + printable(block.text), "bold"))
            case Table():
                table = RichTable(box=box.SIMPLE_HEAD)
                for column in block.columns:
                    table.add_column(Text(printable(column)), overflow="fold", min_width=min(len(column), 8))
                for row in block.rows:
                    table.add_row(*(Text(printable(cell), _COLOURS.get(cell, "")) for cell in row))
                console.print(table)


def _markdown(text: str) -> str:
    text = re.sub(r"([\\`*\[\]|~$]|^[#+-]|(?<!\w)_|_(?!\w))", r"\\\1", printable(" ".join(text.split())))
    return html.escape(text, quote=False).replace("@", "@&#8203;")  # Or pasting it would notify whoever is named.


def _html(text: str) -> str:
    return html.escape(printable(text))


def _html_cell(text: str) -> str:
    if text in _COLOURS:
        return f'<td><span class="badge {_COLOURS[text]}">{text}</span></td>'
    return f"<td>{_html(text)}</td>"
