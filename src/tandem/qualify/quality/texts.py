"""Finds the texts to score: the user's files, or prose and code that come with Python."""

import argparse
import inspect
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from tandem.errors import TandemError
from tandem.files import read_text

_LARGEST_FILE_IN_FOLDER = 1 << 20
"""In bytes. Larger files in a project's folder are data or logs, and not what a model is asked to write."""
_INSTALLED_FOLDERS = ("node_modules", "__pycache__", "site-packages")
_TOPICS = ("execmodel", "objects", "exceptions", "import", "compound", "types")


@dataclass(frozen=True)
class Text:
    """A text to score, with the name under which the report shows it."""

    name: str
    content: str


def default_texts() -> list[Text]:
    return [
        Text("Python's language reference", "\n".join(topics[name] for name in _TOPICS)),
        Text("argparse.py", inspect.getsource(argparse)),
    ]


def read_texts(paths: Sequence[Path]) -> list[Text]:
    """Read the named files, and the text files in the named folders. A named file that is not text is an error."""
    texts: list[Text] = []
    for path in dict.fromkeys(path.expanduser() for path in paths):
        if not path.is_dir():
            texts.append(Text(path.name, _read_file(path)))
        elif found := list(_read_folder(path)):
            texts += found
        else:
            raise TandemError(f"{path} holds no text file. Give --files some of your own prose or code.")
    return texts


def _read_file(path: Path) -> str:
    content = read_text(path)
    if "\0" in content:
        raise TandemError(f"{path} is not a text file. Give --files some of your own prose or code.")
    if not content.strip():
        raise TandemError(f"{path} is empty. Leave it out of --files.")
    return content


def _read_folder(folder: Path) -> Iterator[Text]:
    """Yield a folder's text files in name order. Hidden files are skipped, because files such as .env hold keys."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _INSTALLED_FOLDERS)
        for name in sorted(names):
            path = Path(parent, name)
            if name.startswith(".") or not path.is_file() or path.stat().st_size > _LARGEST_FILE_IN_FOLDER:
                continue
            try:
                yield Text(path.relative_to(folder).as_posix(), _read_file(path))
            except TandemError:
                continue
