"""Names the code that runs: a release number, and a hash of the package's source.

Users update with `git pull`, so many different trees carry one release number. The hash tells them apart. It is made
from the files rather than from git, so a checkout, a wheel and an install from a git URL all give the same hash.
"""

import functools
import hashlib
import os

RELEASE = "0.3.0"
_SOURCE_SUFFIXES = (".py", ".js", ".css", ".html")


def hash_source(folder: str) -> str:
    """Return 12 hex digits that depend on the name and content of every source file under `folder`.

    Line endings do not count, because git may change them on Windows. Nor do bytecode and the files that editors leave.
    """
    paths = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(_SOURCE_SUFFIXES) and not name.startswith("."):
                path = os.path.join(parent, name)
                paths[path.removeprefix(folder).replace(os.sep, "/")] = path
    digest = hashlib.sha256()
    for name, path in sorted(paths.items()):
        with open(path, "rb", buffering=0) as file:
            content = file.read().replace(b"\r\n", b"\n")
        digest.update(os.fsencode(name) + b"\0" + content + b"\0")
    return digest.hexdigest()[:12]


@functools.cache
def source_hash() -> str:
    """Return the hash of this package. The files are read once, so `git pull` does not rename a running server."""
    return hash_source(os.path.dirname(__file__))
