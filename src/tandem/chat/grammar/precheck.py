"""Compiles a grammar that may be harmful in a subprocess before the server compiles it.

llguidance follows references by recursion, so a long chain of rules or `$ref`s overflows the stack and ends the
process. llguidance's own limits also start only with the first mask. Before that mask, a few nested repeats can take
minutes and gigabytes.
"""

import hashlib
import json
import sys
import threading
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tandem.chat.bounded_process import read_input, run_bounded
from tandem.chat.lru import BoundedCache

TIMEOUT_SECONDS = 20.0
MAX_MEMORY_BYTES = 512 << 20
LIMITS = LLParserLimits(max_items_in_row=20_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000)
"""These are ten times llguidance's default limits, which are too low for a request with the most tools allowed."""
TOO_DEEP = "its rules or references are nested too deeply"
_CURE = "Simplify it, or lower its repeat counts"
_HARMLESS_BYTES = 2048
_CPU_SECONDS, _BYTES_PER_CPU_SECOND = 2.0, 32 << 10
_PROCESSES_AT_ONCE = 2
_STACK_BYTES = 1 << 20
"""The subprocess gets a smaller stack than the server's threads have on any system, so it overflows first."""


class GrammarPrecheck:
    """Checks that grammars are safe to compile, and caches the results."""

    def __init__(self) -> None:
        self._results: BoundedCache[bytes, dict[int, str]] = BoundedCache(4096)
        self._processes = threading.Semaphore(_PROCESSES_AT_ONCE)

    def faulty_parts(self, grammar: str, parts: Sequence[str], *, may_explode: bool) -> dict[int, str]:
        """Return the error of each of the `parts` that makes `grammar` invalid, by the part's index.

        One subprocess checks all the parts. A short grammar needs no subprocess, unless it `may_explode`. Raises
        ValueError if the grammar is not safe to compile in this process.
        """
        if not may_explode and len(grammar.encode()) <= _HARMLESS_BYTES:
            return _compile(grammar, parts)
        job = json.dumps([grammar, parts]).encode()
        digest = hashlib.sha256(job).digest()
        if (errors := self._results.get(digest)) is None:
            with self._processes:
                errors = _compile_in_subprocess(job)
            self._results.put(digest, errors, 1 + len(errors))
        return errors


def _compile_in_subprocess(job: bytes) -> dict[int, str]:
    # CPU time does not grow when the machine is busy, so its limit can be short.
    cpu_seconds = _CPU_SECONDS + len(job) / _BYTES_PER_CPU_SECOND
    output, exceeded = run_bounded(
        [__name__], job, seconds=TIMEOUT_SECONDS, cpu_seconds=cpu_seconds, memory_bytes=MAX_MEMORY_BYTES
    )
    if exceeded == "time":
        raise ValueError(f"it takes over {min(cpu_seconds, TIMEOUT_SECONDS):.0f} s to compile. {_CURE}")
    if exceeded == "memory":
        raise ValueError(f"it takes over {MAX_MEMORY_BYTES >> 20} MiB to compile. {_CURE}")
    if not output:
        raise ValueError(TOO_DEEP)
    return dict(json.loads(output))


def _compile(grammar: str, parts: Sequence[str]) -> dict[int, str]:
    if not LLMatcher.validate_grammar(grammar, limits=LIMITS):
        return {}
    errors = (LLMatcher.validate_grammar(part, limits=LIMITS) for part in parts)
    return {index: error.partition("\n")[0][:300] for index, error in enumerate(errors) if error}


def _check_and_print(grammar: str, parts: Sequence[str]) -> None:
    errors = _compile(grammar, parts)
    if not parts:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()
    print(json.dumps(list(errors.items())))


def _main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_check_and_print, args=json.loads(read_input())).start()


if __name__ == "__main__":
    _main()
