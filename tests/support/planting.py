"""Runs test code inside worker processes, before the worker's own."""

import os
import textwrap
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


def plant(folder, code):
    """The environment under which every worker runs `code` first. Other processes are left alone."""
    source = "import sys\nif 'tandem.worker' in sys.orig_argv:\n" + textwrap.indent(code, "    ") + "\n"
    Path(folder, "sitecustomize.py").write_text(source, encoding="utf-8")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(PROJECT), *filter(None, [os.environ.get("PYTHONPATH")])])}
