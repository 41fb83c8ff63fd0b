"""Commands that are printed for the user to paste."""

import sys
from collections.abc import Sequence

if sys.platform == "win32":
    from mslex import join
else:
    from shlex import join


def tandem_command(arguments: Sequence[str]) -> str:
    """Quoted for this system's shell: cmd on Windows."""
    return join(["tandem", *arguments])
