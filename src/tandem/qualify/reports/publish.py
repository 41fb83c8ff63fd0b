"""Writes a result as JSON, Markdown and HTML, cleaned for sharing, with the server's description."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tandem import __version__
from tandem.files import write_atomically
from tandem.qualify.reports import formats
from tandem.qualify.reports.document import Block, Code, Document, Heading, Table, to_html, to_markdown
from tandem.qualify.reports.launcher import launcher_scripts
from tandem.qualify.reports.redact import redact
from tandem.qualify.server import ServerFacts


class Result(msgspec.Struct, kw_only=True):
    """The base of every report. It records when the report was made, and by which version of Tandem."""

    at: str = msgspec.field(default_factory=formats.timestamp)
    tandem_version: str = __version__

    @property
    def byline(self) -> str:
        return f"Recorded at {self.at} by Tandem {self.tandem_version}."


_STATUS_FACTS = ("reason", "link", "dtype", "kv_cache_dtype", "prefix_caching", "restarts", "banned")
_STATUS_TABLES = {"versions": "Versions", "ranks": "Ranks and cards", "kernels": "Kernels", "proofs": "Self-tests"}

R = TypeVar("R", bound=Result)


def publish(folder: Path, kind: str, result: R, layout: Callable[[R], Document], secrets: Sequence[str]) -> Document:
    result = msgspec.convert(redact(msgspec.to_builtins(result), secrets), type(result))
    document = layout(result)
    formats.make_folder(folder)
    formats.save(folder / f"{kind}.json", kind, result)
    write_atomically(folder / f"{kind}.md", to_markdown(document))
    write_atomically(folder / f"{kind}.html", to_html(document))
    server: ServerFacts | None = getattr(result, "server", None)
    for name, script in launcher_scripts(server.status if server else {}).items():
        write_atomically(folder / name, script)
        (folder / name).chmod(0o755)
    return document


def setup(server: ServerFacts) -> dict[str, str]:
    """Return the hardware and settings that a reader needs beside a figure. Only a Tandem server tells all of them."""
    status, identity = server.status, server.identity
    cards = (rank.get("card") for rank in status.get("ranks") or [] if isinstance(rank, dict))
    names = Counter(_cell(card.get("name") if isinstance(card, dict) else card) for card in cards if card)
    sizes = {kind: status.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline", "data")}
    split = ", ".join(f"{kind} parallel {size}" for kind, size in sizes.items() if size and size != 1)
    facts = {
        "hardware": ", ".join(f"{count} x {name}" for name, count in names.items()),
        "format": status.get("weight_format"),
        "split": split or (sizes["tensor"] and "none"),
        "KV cache": status.get("kv_cache_dtype"),
        "drafter": "drafter" in status and (status["drafter"] or "off"),
        "software": " ".join(_cell(identity[name]) for name in ("software", "version") if name in identity),
    }
    return {name: _cell(value) for name, value in facts.items() if value}


def setup_sentence(server: ServerFacts) -> str:
    facts = dict.fromkeys(("hardware", "format", "split"), "not reported") | setup(server)
    sentence = "; ".join(f"{name}: {value}" for name, value in facts.items())
    return f"{sentence[0].upper()}{sentence[1:]}."


def server_blocks(server: ServerFacts, title: str = "Server") -> list[Block]:
    apart = ("versions", "launch_arguments", "environment")
    facts = {"url": server.url} | server.identity | {"max_context": server.max_context}
    facts |= {name: server.status.get(name) for name in _STATUS_FACTS}
    rows = [[name.replace("_", " "), _cell(value)] for name, value in facts.items() if value and name not in apart]
    blocks: list[Block] = [Heading(title), Table(["Fact", "Value"], rows)]
    for name, heading in _STATUS_TABLES.items():
        if table := _tabulate(server.status.get(name), across=name == "ranks"):
            blocks += [Heading(heading), table]
    for name, script in launcher_scripts(server.status).items():
        blocks += [Heading(name), Code(script.replace("\r\n", "\n"))]
    return blocks


def _tabulate(value: Any, across: bool) -> Table | None:
    """Turn JSON data into a table, or return None. A list's items become rows, or columns if `across`."""
    if isinstance(value, dict) and value:
        return Table(["Name", "Value"], [[name, _cell(item)] for name, item in value.items()])
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        columns = [
            name for name in dict.fromkeys(name for item in value for name in item) if name not in ("pid", "kernels")
        ]
        rows = [[_cell(item.get(column)) for column in columns] for item in value]
        grid = [[column.replace("_", " ") for column in columns], *rows]
        grid = [list(line) for line in zip(*grid, strict=True)] if across else grid
        return Table(grid[0], grid[1:]) if columns else None
    return None


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_cell(item)}" for name, item in value.items())
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def number(value: float | None) -> str:
    """Three or more significant digits."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
