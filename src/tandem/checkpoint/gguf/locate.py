"""Finds the GGUF file that a user means: by its path, by its folder, or as `owner/repo:Q4_K_M` on the hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tandem.checkpoint import hub
from tandem.checkpoint.files import checked_size
from tandem.errors import TandemError

_PART = re.compile(r"(?i)-(\d{5})-of-(\d{5})(\.gguf)$")
_SUBFOLDER_FILES = ("[!.]*/[!.]*", "snapshots/*/[!.]*", "snapshots/*/*/[!.]*")
_MOST_LISTED = 40
_HEADER_BYTES = 24 << 20
"""How much of a file is downloaded to plan its model. A header with 248,320 tokens takes about 16 MB."""
OLLAMA_ADVICE = "For a model of Ollama's, name the file that `ollama show --modelfile NAME` prints after FROM."


@dataclass(frozen=True)
class HubModel:
    """A GGUF model in a repository on the hub."""

    repository: str
    revision: str | None
    files: tuple[str, ...]
    """The model's parts, followed by the vision tower and the MTP head if the user named those."""

    def cached(self) -> Path | None:
        """Return the model's first part if all its files have been downloaded."""
        paths = [hub.cached_file(self.repository, self.revision, file) for file in self.files]
        return paths[0] if all(paths) else None

    def fetch_headers(self) -> Path:
        """Download enough of each file to plan the model, and return the beginning of its first part."""
        return hub.fetch_beginnings(self.repository, self.revision, self.files, _HEADER_BYTES) / self.files[0]

    def fetch(self) -> Path:
        """Download the files, and return the model's first part."""
        return hub.fetch_files(self.repository, self.revision, self.files) / self.files[0]


def has_magic(path: Path) -> bool:
    """Return whether a file starts as a GGUF file does. Files in Ollama's store have no suffix to tell by."""
    checked_size(path)
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_tower_name(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def is_mtp_name(name: str) -> bool:
    return PurePosixPath(name).name.lower().startswith("mtp-")


def part_paths(path: Path) -> list[Path]:
    """Return the paths of all parts of the model that `path` belongs to, whether they exist or not."""
    return [path.with_name(name) for name in _part_names(path.name)]


def names_in(folder: Path) -> list[str]:
    """Return the names of a folder's GGUF files. Hidden files are left out, such as macOS's `._` companions."""
    return sorted(path.name for path in folder.glob("[!.]*") if is_gguf_name(path.name))


def model_in_folder(folder: Path) -> Path | None:
    """Return the only GGUF model in a folder, or None if the folder has no GGUF model.

    Subfolders are searched too, unless they hold checkpoints of another kind. A repository often has a subfolder for
    each type, and the hub's cache has one for each commit.
    """
    models = _models(names_in(folder))
    if not models and not any(folder.glob("*/config.json")):
        paths = [path for pattern in _SUBFOLDER_FILES for path in folder.glob(pattern) if is_gguf_name(path.name)]
        models = _models([path.relative_to(folder).as_posix() for path in paths])
        if not models and any([*folder.glob("sha256-*"), *folder.glob("blobs/sha256-*")]):
            raise TandemError(f"{folder} is Ollama's store, whose files have no names of models. {OLLAMA_ADVICE}")
    if len(models) > 1:
        raise TandemError(f"{folder} holds several GGUF models. Name one of these files: {_listed(models)}.")
    return folder / models[0] if models else None


def find_on_hub(repository: str, tag: str, revision: str | None, extras: Sequence[str]) -> HubModel:
    """Return the model in a hub repository whose file name ends in `tag`. An empty tag matches every model.

    Those of `extras` that are names of files in the repository are counted among the model's files.
    """
    names = [name for name in hub.list_files(repository, revision) if is_gguf_name(name)]
    models = _models(names)
    if not models:
        raise TandemError(f"{repository} has no GGUF model. Name a repository that has one, or leave out `:{tag}`.")
    matches = _tagged(models, tag) if tag else models
    if len(matches) != 1:
        problem = "several GGUF models" if matches else "no GGUF model"
        raise TandemError(
            f"{repository} has {problem}{f' named {tag}' if tag else ''}. Write {repository}:TYPE, where TYPE is the "
            f"type in one of these names: {_listed(matches or models)}."
        )
    return HubModel(repository, revision, (*_part_names(matches[0]), *(name for name in extras if name in names)))


def _part_names(name: str) -> list[str]:
    match = _PART.search(name)
    if match is None:
        return [name]
    stem, count, suffix = name[: match.start()], match[2], match[3]
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, max(int(count), 1) + 1)]


def _models(names: Sequence[str]) -> list[str]:
    """Return the first part of each language model among these files."""
    models = (name for name in names if not (is_tower_name(name) or is_mtp_name(name) or _is_imatrix_name(name)))
    return sorted({_part_names(name)[0] for name in models})


def _is_imatrix_name(name: str) -> bool:
    """Return whether a file holds the importance matrix that a quantiser used, and not a model."""
    return bool(re.search(r"(?i)(^|/)imatrix[^/]*$|imatrix\.gguf$", name))


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    def ending_in(ending: str) -> list[str]:
        pattern = re.compile(rf"(?i)(^|[-._/]){re.escape(ending)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$")
        return [name for name in models if pattern.search(name)]

    # A repository may have both Q4_K_M and UD-Q4_K_M. The shorter tag then means the first.
    matches, dynamic = ending_in(tag), ending_in(f"UD-{tag}")
    return [name for name in matches if name not in dynamic] or matches


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
