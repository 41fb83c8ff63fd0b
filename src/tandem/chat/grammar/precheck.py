"""Compiles a large grammar in a process of its own first.

llguidance follows references by recursion, so a long enough chain of rules or `$ref`s overflows the stack and ends
the process. Nor can a compilation that takes minutes be interrupted in a thread.
"""

import hashlib
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

from tandem.chat.lru import BoundedCache

TIMEOUT_SECONDS = 20.0
_HARMLESS_BYTES = 2048
_STACK_BYTES = 1 << 20
"""Less than the server's threads have on any system."""


class GrammarPrecheck:
    def __init__(self) -> None:
        self._passed: BoundedCache[bytes, bool] = BoundedCache(4096)

    def problem(self, grammar: str) -> str | None:
        """Why the grammar must not be compiled in this process. It may still be invalid when there is no danger."""
        encoded = grammar.encode()
        digest = hashlib.sha256(encoded).digest()
        if len(encoded) <= _HARMLESS_BYTES or self._passed.get(digest):
            return None
        command = [sys.executable, "-P", "-m", __name__]
        try:
            process = subprocess.run(command, input=encoded, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"it takes over {TIMEOUT_SECONDS:g} s to compile"
        if process.returncode:
            return "its rules or references are nested too deeply"
        self._passed.put(digest, True, 1)
        return None


def _compile(grammar: str) -> None:
    LLMatcher.validate_grammar(grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    _main()
