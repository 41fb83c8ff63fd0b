"""Runs the `tandem` command. Each subcommand is imported only when it is run, so the clients start quickly."""

import importlib
import io
import logging
import sys

from tandem import __version__
from tandem.errors import TandemError, nearest

COMMANDS = {
    "serve": ("serve:main", "Serve a model; takes vLLM's flags too"),
    "ovms": ("ovms.command:main", "Serve a model from an OpenVINO Model Server launch line"),
    "plan": ("plan:main", "Show how a model would fit on given cards, from its config alone"),
    "doctor": ("doctor.command:main", "Check the cards, kernels and link, with or without a model, and print a report"),
    "report": ("report.command:main", "Bundle faults, logs, versions and hardware for a bug report"),
    "chat": ("chat:main", "Talk to a running server in the terminal"),
    "connect": ("connect:main", "Print a coding agent's or other client's settings for a running server"),
    "tune": ("tune.command:main", "Find the fastest split, link and drafts on this machine, and write a config"),
    "bench": ("qualify_commands:bench", "Measure the speed of any OpenAI-compatible server"),
    "compare": ("qualify_commands:compare", "Compare two servers, or two saved runs"),
    "quality": ("qualify_commands:quality", "Measure what quantisation or another set-up costs in quality"),
    "soak": ("qualify_commands:soak", "Watch a server under load for hours or days"),
    "qualify": ("qualify_commands:qualify", "Run every check against a server and write a report"),
}


class UsageError(TandemError):
    """The command line itself is wrong. Exits with 2, as argparse does."""


def main(argv: list[str] | None = None) -> int:
    _prepare_output()
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except TandemError as error:
        print(f"tandem: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("usage: tandem COMMAND [flags]\n")
        for name, (_, summary) in COMMANDS.items():
            print(f"  {name:9}{summary}")
        print("\n`tandem COMMAND --help` lists a command's flags.")
        return 0 if argv else 2
    if argv[0] in ("-v", "--version"):
        print(f"tandem {__version__}")
        return 0
    if argv[0] not in COMMANDS:
        raise UsageError(f"{argv[0]!r} is not a command.{nearest(argv[0], list(COMMANDS))} `tandem --help` lists them.")
    module, _, function = COMMANDS[argv[0]][0].partition(":")
    return getattr(importlib.import_module(f"tandem.cli.{module}"), function)(argv[1:])


def _prepare_output() -> None:
    # A Windows pipe has a legacy code page, in which a model's or a folder's name may not be writable.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("tandem")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)


LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(LOG_FORMAT.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)
