"""Detects corrupted output. The limits leave room for code, tables and rules of dashes."""

import itertools
import re
import unicodedata
from collections.abc import Iterator

import numpy

from tandem.qualify.reply import RAW, Call, Fault, Reply

RULE_CHARACTERS = frozenset("-=_*#~.+/^─━═—–·")
_RUN = re.compile(r"(.)\1{4,}", re.DOTALL)
_LONGEST_PHRASE = 600
_SHORTEST_LOOP = 64
_UNDECODED = re.compile("[\ufffd\ud800-\udfff\x00-\x08\x0e-\x1a\x1c-\x1f]")
# UTF-8 read as Latin-1 or Windows-1252.
_MOJIBAKE = re.compile("[ÃÂÐÑ][\x80-\xbf]|â[€\x80]|ðŸ|ï¿½")
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "HALFWIDTH", "FULLWIDTH")


def examine(call: Call, reply: Reply, prompt: str = "") -> Fault | None:
    """Return the first thing wrong with a reply. What the `prompt` itself holds may be quoted without alarm."""
    cut_short = reply.finish_reason in ("length", None)
    texts = [reply.reasoning, reply.text, *(tool["arguments"] for tool in reply.tool_calls.values())]
    for text in texts:
        if fault := find_wall(text, cut_short, prompt):
            return fault
    if reply.failure:
        return reply.failure
    for text in texts:
        if fault := find_broken_text(text, cut_short, prompt) or find_loop(text, cut_short, prompt):
            return fault
    return _find_missing_answer(call, reply)


def find_wall(text: str, cut_short: bool = False, prompt: str = "") -> Fault | None:
    """Find one character that is repeated over and over."""
    solid = len("".join(text.split()))
    for run in _RUN.finditer(text):
        character, length = run[1], len(run[0])
        whole = length >= 0.9 * solid
        at_end = not text[run.end() :].strip()
        if character.isspace():
            limit = 64 if at_end and cut_short and character != " " else 400
        elif character in RULE_CHARACTERS:
            limit = 160 if whole else 400
        elif character == "!":
            limit = 5 if whole else 100 if _in_code(text, run.start()) else 16 if at_end else 32
        else:
            limit = 24 if whole else 48 if at_end and cut_short else 400 if _in_code(text, run.start()) else 128
        if length >= limit and run[0] not in prompt:
            return Fault("wall", f"{character * 5!r}, {length} in a row")
    return None


def find_loop(text: str, cut_short: bool = False, prompt: str = "") -> Fault | None:
    """Find a repeated phrase that fills the answer or runs to its end."""
    for start, end, period in _repeats(text):
        unit, length = text[start : start + period], end - start
        if len(set(unit)) == 1 or text[start:end] in prompt:
            continue
        times = length // len(unit)
        at_end = len(text) - end <= len(unit) + 2
        if _in_code(text, end) or ("|" in unit and len(set(unit)) > 2):
            looping = at_end and cut_short and length >= 800
        elif not any(character.isalnum() for character in unit):
            looping = length >= (64 if "!" in unit else 400)
        else:
            fills = length >= 0.8 * len(text) and length >= 80 and times >= 6
            looping = fills or length >= 1500 or (at_end and length >= 200 and (cut_short or times >= 6))
        if looping:
            return Fault("loop", f"the same {len(unit)} characters {times} times over")
    return None


def _repeats(text: str) -> Iterator[tuple[int, int, int]]:
    """Yield the (start, end, period) of each stretch that holds one phrase four times or more."""
    codes = numpy.frombuffer(text.encode("utf-32-le", "surrogatepass"), numpy.uint32)
    for period in range(2, min(_LONGEST_PHRASE, len(text) // 4) + 1):
        same = (codes[period:] == codes[:-period]).tobytes() + b"\0"
        end = 0
        while (start := same.find(b"\1" * max(3 * period, _SHORTEST_LOOP - period), end)) >= 0:
            end = same.index(b"\0", start)
            yield start, end + period, period


def find_broken_text(text: str, cut_short: bool = False, prompt: str = "") -> Fault | None:
    if cut_short:  # The token limit may fall inside a character.
        text = text.rstrip("\ufffd") or text[3:]
    if len(found := [c for c in _UNDECODED.findall(text) if c not in prompt]) >= 2:
        return Fault("broken text", f"{len(found)} replacement or control characters")
    if len(found := [c for c in _MOJIBAKE.findall(text) if c not in prompt]) >= 3:
        return Fault("broken text", f"{len(found)} characters in the wrong encoding")
    if not text.isascii() and (scripts := _jumbled_scripts(text[-2000:])):
        return Fault("broken text", f"a jumble of {scripts} writing systems")
    return None


def _jumbled_scripts(text: str) -> int:
    """Return how many scripts alternate, if they do so at nearly every word.

    Translations have punctuation between them.
    """
    seen: set[str] = set()
    switches = 0
    for phrase in re.findall(r"[\w ]+", text):
        scripts = [_script(character) for character in phrase if character.isalpha()]
        seen.update(scripts)
        switches += sum(a != b for a, b in itertools.pairwise(scripts))
    return len(seen) if len(seen) >= 4 and switches >= max(12, len(text) / 20) else 0


def _script(character: str) -> str:
    name = unicodedata.name(character, "")
    return "CJK" if name.startswith(_EAST_ASIAN) else name.partition(" ")[0]


def _in_code(text: str, position: int) -> bool:
    return text.count("```", 0, position) % 2 == 1


def _find_missing_answer(call: Call, reply: Reply) -> Fault | None:
    if reply.tool_calls or (reply.reasoning.strip() and reply.finish_reason == "length"):
        return None
    words = reply.text.split()
    if not words and (call.route != RAW or call.answer):  # A bare prompt may be a finished text.
        if reply.finish_reason == "length" and (reply.sent.get("max_tokens") or 16) < 16:
            return None
        if reply.content is None:
            return Fault("null content", "a successful response whose content is null or empty")
        return Fault("empty content", "a successful response with no text")
    if call.wordy and len(words) == 1 and len(words[0]) <= 16:
        return Fault("one-token answer", "a single word where a long answer was due")
    return None
