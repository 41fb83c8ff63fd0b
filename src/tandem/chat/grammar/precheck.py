"""Compiles a large grammar in a process of its own first.

llguidance follows references by recursion, so a long enough chain of rules or `$ref`s overflows the stack and ends
the process. Nor can a compilation that takes minutes be interrupted in a thread.
"""

import hashlib
import json
import subprocess
import sys
import threading
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tandem.chat.lru import BoundedCache

TIMEOUT_SECONDS = 20.0
LIMITS = LLParserLimits(max_items_in_row=20_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000)
"""Ten times llguidance's own, for a choice among the most tools that a request may have."""
TOO_DEEP = "its rules or references are nested too deeply"
_HARMLESS_BYTES = 2048
_STACK_BYTES = 1 << 20
"""Less than the server's threads have on any system."""


class GrammarPrecheck:
    def __init__(self) -> None:
        self._results: BoundedCache[bytes, dict[int, str]] = BoundedCache(4096)

    def faulty_parts(self, grammar: str, parts: Sequence[str] = ()) -> dict[int, str]:
        """The errors of those `parts` that make the grammar invalid, by index. One process tries them all.

        Raises ValueError if the grammar must not be compiled in this process.
        """
        if len(grammar.encode()) <= _HARMLESS_BYTES:
            return _compile(grammar, parts)
        order = json.dumps([grammar, parts]).encode()
        digest = hashlib.sha256(order).digest()
        if (errors := self._results.get(digest)) is None:
            command = [sys.executable, "-P", "-m", __name__]
            try:
                process = subprocess.run(command, input=order, capture_output=True, timeout=TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired as error:
                raise ValueError(f"it takes over {TIMEOUT_SECONDS:g} s to compile") from error
            if process.returncode or not process.stdout:
                raise ValueError(TOO_DEEP)
            errors = dict(json.loads(process.stdout))
            self._results.put(digest, errors, 1 + len(errors))
        return errors


def _compile(grammar: str, parts: Sequence[str]) -> dict[int, str]:
    if not LLMatcher.validate_grammar(grammar, limits=LIMITS):
        return {}
    errors = (LLMatcher.validate_grammar(part, limits=LIMITS) for part in parts)
    return {index: error.partition("\n")[0][:300] for index, error in enumerate(errors) if error}


def _trial(grammar: str, parts: Sequence[str]) -> None:
    errors = _compile(grammar, parts)
    if not parts:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()
    print(json.dumps(list(errors.items())))


def _main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_trial, args=json.loads(sys.stdin.buffer.read())).start()


if __name__ == "__main__":
    _main()
