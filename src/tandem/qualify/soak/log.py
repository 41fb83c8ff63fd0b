"""Appends the soak's events to a log, one JSON object a line. Every total is worked out from that log.

Each line ends in `crc`, the CRC-32 of the whole log up to there, so that a changed or missing line shows. A kill can
tear the last line. That one is forgiven, and the checksum of the line after it shows that it was the last.
"""

import json
import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil

from tandem.errors import TandemError
from tandem.files import write_atomically
from tandem.qualify.judge import Baseline
from tandem.qualify.reply import Call, Fault, Reply
from tandem.qualify.reports import formats
from tandem.qualify.soak.cross_check import file_with_unlogged_incident

LOG_NAME = "soak.jsonl"
_CHECKED_LINE = re.compile(rb'(.*), "crc": (\d+)}', re.DOTALL)
_TORN_BEFORE_CHECKSUMS = re.compile(rb'{"event": "covered"[^{}]*')


class Event(msgspec.Struct, tag_field="event", tag=str.lower, kw_only=True):
    """One line of the soak's log."""

    at: str = msgspec.field(default_factory=formats.timestamp)


class Identity(Event):
    """Starts a new count."""

    identity: dict[str, Any]
    changed: list[str] = []


class Start(Event):
    """The soak was started or resumed."""

    duration: float
    streams: int
    pid: int
    process_started: float


class Calibrated(Event):
    """Records what the model got right at the start, which is the standard for later replies."""

    baseline: Baseline


class Covered(Event):
    """Time during which the server was answering, and the work done since the last such event."""

    seconds: float
    requests: int = 0
    live_requests: int = 0
    tokens: int = 0
    probe_rounds: int = 0
    excused: int = 0
    decode_rate: float | None = None
    first_token_seconds: float | None = None


class Incident(Event):
    """Records one fault, and names the file that holds its request and reply."""

    kind: str
    detail: str
    request: str
    covered_seconds: float
    output_hash: str | None = None
    file: str | None = None


class Note(Event):
    """Records something that is not a fault but belongs in the report."""

    text: str


AnyEvent = Identity | Start | Calibrated | Covered | Incident | Note


@dataclass
class Count:
    """All that has happened since the server last changed."""

    identity: dict[str, Any]
    since: str
    changed: list[str]
    baseline: Baseline | None = None
    starts: list[Start] = field(default_factory=list)
    spans: list[Covered] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    seconds: float = 0.0

    def total(self, name: str) -> int:
        return sum(getattr(span, name) for span in self.spans)

    @property
    def duration(self) -> float:
        return self.starts[-1].duration if self.starts else 0.0

    @property
    def faults(self) -> dict[str, int]:
        return dict(Counter(incident.kind for incident in self.incidents))


class SoakLog:
    """Reads and appends to a soak's log file, and keeps the totals of its events."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LOG_NAME
        self.counts: list[Count] = []
        self._crc = 0
        self._checked = False
        """A line with a checksum has been read. Logs of version 0.1 have none."""
        content = self.path.read_bytes() if self.path.exists() else b""
        self._line_is_open = bool(content) and not content.endswith(b"\n")
        if content:
            self._read([line.strip() for line in content.split(b"\n")])
        if self.counts and (other := file_with_unlogged_incident(folder, self.counts[0].since, self._incidents)):
            raise TandemError(
                f"{other} records an incident that {self.path} lacks. The log has lost its end, so it gives no "
                "verdict. Restore it from a copy, or soak into another --out."
            )

    @property
    def _incidents(self) -> int:
        return sum(len(count.incidents) for count in self.counts)

    def _read(self, lines: list[bytes]) -> None:
        """Apply the log's events. The last of `lines` is empty unless that line was torn."""
        formats.check_header(_parsed(lines[0]), "soak-log", self.path)
        unreadable: tuple[int, bytes] | None = None
        for number, line in enumerate(lines[1:], 2):
            if not line:
                continue
            data, checked = _parsed(line), _CHECKED_LINE.fullmatch(line)
            if data is None and unreadable is None:
                unreadable = number, line
            else:
                if checked:
                    sound = b"%d" % zlib.crc32(checked[1], self._crc) == checked[2]
                else:
                    sound = not self._checked and (not unreadable or _resumes(data, unreadable[1]))
                if not sound:
                    raise self._damaged(unreadable[0] if unreadable else number)
                self._forgive(unreadable)
                self._checked, unreadable = bool(checked), None
                try:
                    self._apply(msgspec.convert(data, AnyEvent))
                except (msgspec.ValidationError, IndexError) as error:
                    raise self._damaged(number) from error
            self._crc = zlib.crc32(line, self._crc)
        if unreadable and unreadable[0] < len(lines):
            raise self._damaged(unreadable[0])
        self._forgive(unreadable)

    def _forgive(self, torn: tuple[int, bytes] | None) -> None:
        """Accept a torn last line. If that line began an incident, the incident still counts."""
        if torn and torn[1].startswith(b'{"event": "in') and self.counts:
            self._apply(Incident("torn record", f"line {torn[0]} of the log", "unknown", self.count.seconds))

    def _damaged(self, number: int) -> TandemError:
        return TandemError(
            f"Line {number} of {self.path} is damaged, or a line before it is missing. The log may hide an incident, "
            "so it gives no verdict. Restore it from a copy, or soak into another --out."
        )

    @property
    def count(self) -> Count:
        return self.counts[-1]

    def claim(self) -> None:
        """Make the log ready to append to, unless another soak is writing it."""
        for start in self.count.starts[-1:] if self.counts else []:
            if start.pid != os.getpid() and _is_running(start):
                raise TandemError(f"Process {start.pid} is soaking into {self.folder}. Stop it, or use another --out.")
        formats.make_folder(self.folder)
        if not self.path.exists() or not self.path.stat().st_size:
            write_atomically(self.path, json.dumps(formats.header("soak-log")) + "\n")

    def append(self, event: AnyEvent) -> None:
        line = json.dumps(msgspec.to_builtins(event)).encode().removesuffix(b"}")
        line += b', "crc": %d}' % zlib.crc32(line, self._crc)
        with self.path.open("ab") as file:
            file.write(b"\n" * self._line_is_open + line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._crc, self._line_is_open = zlib.crc32(line, self._crc), False
        self._apply(event)

    def add_incident(self, fault: Fault, call: Call | None, reply: Reply | None, keep_text: bool = True) -> Incident:
        incident = Incident(fault.kind, fault.detail, call.name if call else "health check", self.count.seconds)
        if call and reply:
            incident.output_hash = reply.digest
        if call and reply and keep_text:
            incident.file = save_incident(self.folder, self._incidents + 1, fault, call, reply)
        self.append(incident)
        return incident

    def _apply(self, event: AnyEvent) -> None:
        match event:
            case Identity():
                self.counts.append(Count(event.identity, event.at, event.changed))
            case Start():
                self.count.starts.append(event)
            case Calibrated():
                self.count.baseline = event.baseline
            case Covered():
                self.count.spans.append(event)
                self.count.seconds += event.seconds
            case Incident():
                self.count.incidents.append(event)
            case Note():
                self.count.notes.append(event)


def save_incident(folder: Path, number: int, fault: Fault, call: Call, reply: Reply, prefix: str = "") -> str:
    """Writes the exchange, and beside it the bare request for curl. Returns the first's path within `folder`."""
    name = f"incidents/{prefix}{number:04d}-{fault.kind.replace(' ', '-')}"
    formats.make_folder(folder / "incidents")
    write_atomically(folder / f"{name}.request.json", json.dumps(reply.sent))
    record = {
        "at": formats.timestamp(),
        "kind": fault.kind,
        "detail": fault.detail,
        "route": call.route,
        "request": reply.sent,
        "replay": f'curl "$URL{call.route}" -H "Content-Type: application/json" -d @{name}.request.json',
        "output": reply.output,
        "output_hash": reply.digest,
        "finish_reason": reply.finish_reason,
    }
    formats.save(folder / f"{name}.json", "incident", record)
    return f"{name}.json"


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _resumes(data: Any, torn: bytes) -> bool:
    """Return whether a torn line from before checksums is followed by a new start.

    Such a tear is known only by its shape and by that start.
    """
    starts = isinstance(data, dict) and data.get("event") in ("start", "identity")
    return starts and _TORN_BEFORE_CHECKSUMS.fullmatch(torn) is not None and b"incident" not in torn


def _is_running(start: Start) -> bool:
    try:
        process = psutil.Process(start.pid)
        return abs(process.create_time() - start.process_started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
