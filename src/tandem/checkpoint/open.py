"""Opens the checkpoint that the user named: a folder, a GGUF file, or a model on the hub."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from tandem.checkpoint import hub
from tandem.checkpoint.catalog import Catalog, has_weights, refuse_foreign_files
from tandem.checkpoint.dflash import DraftCheckpoint, read_draft
from tandem.checkpoint.files import IncompleteError
from tandem.checkpoint.gguf import locate as gguf_files
from tandem.checkpoint.model_kind import refuse_other_kinds
from tandem.checkpoint.source.choose import open_source
from tandem.contracts.model_config import ModelConfig
from tandem.errors import TandemError
from tandem.settings import EngineSettings, FloatName

_Opened = TypeVar("_Opened")
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_HUB_GGUF_NAME = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*):([\w.-]+)")


@dataclass(frozen=True)
class Checkpoint:
    """An opened model: its config, and where each of its tensors is stored."""

    folder: str
    """The model's folder, or its GGUF file."""
    config: ModelConfig
    """`has_mtp`, `vision` and `dflash` say what will be served, given the settings and the tensors present."""
    catalog: Catalog
    draft: DraftCheckpoint | None = None
    incomplete: str = ""
    """Why a local folder's weights cannot be loaded yet. The catalog is then a prediction."""

    @property
    def half_type(self) -> FloatName:
        return self.catalog.half_type

    @property
    def weight_format(self) -> str:
        """Return the format's name for people, such as `fp8`, `int4` or `bfloat16`."""
        return "+".join(sorted(self.catalog.quantizations)) or self.half_type

    @property
    def draft_folder(self) -> str | None:
        return self.draft.folder if self.draft else None

    def with_draft(self, draft: DraftCheckpoint | None) -> "Checkpoint":
        return replace(self, config=replace(self.config, dflash=draft.config if draft else None), draft=draft)


class _Location(NamedTuple):
    """A model's folder or GGUF file, and its name on the hub if its weights may still need to be downloaded."""

    folder: Path
    hub_name: str | None
    hub_gguf: gguf_files.HubModel | None = None
    """Set in place of `hub_name` for a GGUF model on the hub."""
    headers_only: bool = False
    """True if `folder` is only the beginning of a GGUF file that is not downloaded yet."""


def open_checkpoint(settings: EngineSettings, approve: Callable[[Checkpoint], object] | None = None) -> Checkpoint:
    """Downloads what is missing, and checks every tensor's place, type and shape. Reads no weights.

    Before any weights are downloaded, `approve` is given what `open_config` would return, and may raise.
    """
    model, drafter = _locate_all(settings)
    if settings.load_format == "dummy":
        return _predict(model, drafter, settings)
    downloads = [(source.hub_name, source.folder) for source in (model, drafter) if source and source.hub_name]
    if downloads or model.hub_gguf:
        predicted = _predict(model, drafter, settings)
        if approve:
            approve(predicted)
        if model.hub_gguf:
            model = _Location(model.hub_gguf.fetch(), None)
        for name, folder in downloads:
            hub.fetch_weights(name, folder, settings.wants_mtp, predicted.config.vision is not None)
    checkpoint = read_folder(model.folder, settings, with_tensors=True)
    return checkpoint.with_draft(read_draft(drafter.folder, checkpoint.config, with_tensors=True) if drafter else None)


def open_config(settings: EngineSettings) -> Checkpoint:
    """Open a model for planning.

    This downloads no weights, and uses the tensors' headers only if all files are there already.
    """
    return _predict(*_locate_all(settings), settings)


def read_folder(folder: Path, settings: EngineSettings, with_tensors: bool) -> Checkpoint:
    """Open the model alone, without a draft model. `folder` may also be a GGUF file."""
    return Checkpoint(str(folder), *open_source(folder).read(settings, with_tensors))


def _predict(model: _Location, drafter: _Location | None, settings: EngineSettings) -> Checkpoint:
    problems = []

    def best_effort(source: _Location, read: Callable[[bool], _Opened]) -> _Opened:
        if settings.load_format != "dummy":
            if source.folder.is_file():
                return read(not source.headers_only)
            refuse_foreign_files(source.folder)
            try:
                if has_weights(source.folder):
                    return read(True)
            except IncompleteError as error:  # Such as a clone without its large files, or a download under way.
                problems.extend([] if source.hub_name else [str(error)])
        return read(False)

    checkpoint = best_effort(model, partial(read_folder, model.folder, settings))
    draft = best_effort(drafter, partial(read_draft, drafter.folder, checkpoint.config)) if drafter else None
    return replace(checkpoint.with_draft(draft), incomplete=" ".join(problems))


def _locate_all(settings: EngineSettings) -> tuple[_Location, _Location | None]:
    """Find the model, and the draft model if one will be used."""
    model = _locate_model(settings)
    if (settings.mmproj or settings.mtp_file) and not model.folder.is_file():
        raise TandemError(f"--mmproj and --mtp-file are for GGUF models, and {settings.model} is none. Leave them out.")
    if model.hub_name and settings.load_format != "dummy":
        hub.fetch_graphs(model.hub_name, model.folder, settings.wants_mtp, not settings.language_model_only)
    if not settings.draft_model or settings.num_speculative_tokens == 0:
        return model, None
    if gguf_files.is_gguf_name(settings.draft_model):
        raise TandemError("--draft-model takes a DFlash2 model's folder. For a GGUF MTP head, use --mtp-file.")
    return model, _locate_folder(settings.draft_model, settings.draft_revision)


def _locate_model(settings: EngineSettings) -> _Location:
    name, path = settings.model, Path(settings.model).expanduser().absolute()
    if path.is_file() and (gguf_files.is_gguf_name(name) or gguf_files.has_magic(path)):
        return _Location(gguf_files.part_paths(path)[0], None)
    if path.is_dir() and not has_weights(path) and (file := gguf_files.model_in_folder(path)):
        return _Location(file, None)
    if not path.exists() and (wanted := _gguf_on_hub(name, settings.revision)):
        extras = [file for file in (settings.mmproj, settings.mtp_file) if file and not Path(file).is_file()]
        found = gguf_files.find_on_hub(*wanted, settings.revision, extras)
        cached = found.cached()
        return _Location(cached or found.fetch_headers(), None, found, headers_only=cached is None)
    return _locate_folder(name, settings.revision)


def _gguf_on_hub(name: str, revision: str | None) -> tuple[str, str] | None:
    """Return the repository and the tag, if `name` means a GGUF model on the hub."""
    if match := _HUB_GGUF_NAME.fullmatch(name):
        return match[1], match[2]
    if re.fullmatch(r"\w[\w.-]+:[\w.-]+", name):
        raise TandemError(f"There is no file or folder {name}. {gguf_files.OLLAMA_ADVICE}")
    if gguf_files.is_gguf_name(name):
        raise TandemError(f"There is no file {name}. For a GGUF model on the hub, write owner/repository:Q4_K_M.")
    if "gguf" not in name.lower() or not re.fullmatch(_HUB_NAME, name):
        return None
    # Such a repository may have a config.json too, so only safetensors files show that it is of the other kind.
    has_safetensors = any(file.endswith(".safetensors") for file in hub.list_files(name, revision))
    return None if has_safetensors else (name, "")


def _locate_folder(name: str, revision: str | None) -> _Location:
    path = Path(name).expanduser()
    if path.is_file():
        if path.name != "config.json":
            raise TandemError(f"{name} is a file. Name the folder that holds the model's config.json, or a GGUF file.")
        path = path.parent
    on_hub = not path.is_dir()
    if on_hub and not re.fullmatch(_HUB_NAME, name):
        raise TandemError(f"There is no folder {name}. Give a model's folder, or its name on the hub (owner/model).")
    folder = hub.fetch_descriptions(name, revision) if on_hub else path.absolute()
    refuse_other_kinds(name, folder)
    if not (folder / "config.json").exists():
        refuse_foreign_files(folder)
        nested = sorted(folder.glob("*/config.json")) + sorted(folder.glob("snapshots/*/config.json"))
        cure = f"Did you mean {nested[0].parent}?" if nested else "Name the folder of a Hugging Face checkpoint."
        raise TandemError(f"{name} has no config.json. {cure}")
    return _Location(folder, name if on_hub else None)
