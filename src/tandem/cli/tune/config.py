"""Writes flags as the YAML file that `tandem serve --config` reads."""

from pathlib import Path

import yaml

from tandem.cli.flags.parser import Given
from tandem.errors import TandemError
from tandem.files import read_text, write_atomically

_MARK = "# Written by tandem tune"
_HEADER = f"{_MARK} (format version 1), for: tandem serve --config FILE\n"


def write_config(path: Path, flags: Given) -> None:
    keys = {name.removeprefix("--"): value for name, value in flags.items()}
    ordered = {"model": keys["model"]} | keys
    write_atomically(path, _HEADER + yaml.safe_dump(ordered, sort_keys=False, width=float("inf")))


def check_replaceable(path: Path) -> None:
    """Refuse an --out that tune did not write, such as the user's own config."""
    if path.is_dir():
        raise TandemError(f"{path} is a folder. Give --out the name of the config to write, such as tuned.yaml.")
    if path.exists() and not read_text(path).startswith(_MARK):
        raise TandemError(f"{path} exists, and tandem tune did not write it. Choose another --out.")
