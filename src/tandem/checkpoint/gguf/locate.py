"""Finds the GGUF file that a user means: by its path, by its folder, or as `owner/repo:Q4_K_M` on the hub."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tandem.checkpoint import hub
from tandem.checkpoint.files import checked_size
from tandem.errors import TandemError

_PART = re.compile(r"(?i)-(\d{5})-of-(\d{5})(\.gguf)$")
_MOST_LISTED = 40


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
    """Return the only GGUF model in a folder, or None if the folder has no GGUF model."""
    models = _models(names_in(folder))
    if len(models) > 1:
        raise TandemError(f"{folder} holds several GGUF models. Name one of these files: {_listed(models)}.")
    return folder / models[0] if models else None


def fetch_model(repository: str, tag: str, revision: str | None, extras: Sequence[str], download: bool) -> Path:
    """Return the model in a hub repository whose file name ends in `tag`. An empty tag matches every model.

    Only that model's parts are downloaded, and those of `extras` that are names of files in the repository. Without
    `download`, the model must be in the hub's cache already.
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
            f"end of one of these names, such as Q4_K_M: {_listed(matches or models)}."
        )
    wanted = [*_part_names(matches[0]), *(name for name in extras if name in names)]
    if download:
        return hub.fetch_files(repository, revision, wanted) / wanted[0]
    if cached := hub.cached_file(repository, revision, wanted[0]):
        return cached
    raise TandemError(
        f"{wanted[0]} is not downloaded yet, and a GGUF model is planned from its own file. "
        f"Run `hf download {repository} {' '.join(wanted)}`, or serve the model once."
    )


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
