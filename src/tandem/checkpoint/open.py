"""Opens the checkpoint that the user named: a folder, or a model on the hub."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from tandem.checkpoint import hub
from tandem.checkpoint.catalog import Catalog, assume_catalog, has_weights, read_catalog, refuse_foreign_files
from tandem.checkpoint.dflash import DraftCheckpoint, read_draft
from tandem.checkpoint.files import IncompleteError
from tandem.checkpoint.hf_config import parse_config, read_config_document
from tandem.checkpoint.model_kind import refuse_other_kinds
from tandem.checkpoint.params import EMBEDDING
from tandem.checkpoint.prediction import predict_catalog
from tandem.checkpoint.quant_config import SUPPORTED, read_quant_config
from tandem.checkpoint.safetensors_index import read_index
from tandem.contracts.model_config import ModelConfig
from tandem.errors import TandemError
from tandem.settings import EngineSettings, FloatName

_Opened = TypeVar("_Opened")


@dataclass(frozen=True)
class Checkpoint:
    """An opened model: its config, and where each of its tensors is stored."""

    folder: str
    config: ModelConfig
    """`has_mtp`, `vision` and `dflash` say what will be served, given the settings and the tensors present."""
    catalog: Catalog
    half_type: FloatName
    """The 16-bit type that the weights were saved in."""
    draft: DraftCheckpoint | None = None
    incomplete: str = ""
    """Why a local folder's weights cannot be loaded yet. The catalog is then a prediction."""

    @property
    def weight_format(self) -> str:
        """For people: `fp8`, `int4`, `bfloat16`."""
        return "+".join(sorted(self.catalog.quantizations)) or self.half_type

    @property
    def draft_folder(self) -> str | None:
        return self.draft.folder if self.draft else None

    def with_draft(self, draft: DraftCheckpoint | None) -> "Checkpoint":
        return replace(self, config=replace(self.config, dflash=draft.config if draft else None), draft=draft)


class _Source(NamedTuple):
    """A model's folder, and its name on the hub if the folder is a download."""

    folder: Path
    hub_name: str | None


def open_checkpoint(settings: EngineSettings, approve: Callable[[Checkpoint], object] | None = None) -> Checkpoint:
    """Downloads what is missing, and checks every tensor's place, type and shape. Reads no weights.

    Before any weights are downloaded, `approve` is given what `open_config` would return, and may raise.
    """
    model, drafter = _locate_all(settings)
    if settings.load_format == "dummy":
        return _predict(model, drafter, settings)
    if downloads := [(source.hub_name, source.folder) for source in (model, drafter) if source and source.hub_name]:
        predicted = _predict(model, drafter, settings)
        if approve:
            approve(predicted)
        for name, folder in downloads:
            hub.fetch_weights(name, folder, settings.wants_mtp, predicted.config.vision is not None)
    checkpoint = read_folder(model.folder, settings, with_tensors=True)
    return checkpoint.with_draft(read_draft(drafter.folder, checkpoint.config, with_tensors=True) if drafter else None)


def open_config(settings: EngineSettings) -> Checkpoint:
    """For planning: downloads no weights, and uses the tensors' headers only if all are there already."""
    return _predict(*_locate_all(settings), settings)


def read_folder(folder: Path, settings: EngineSettings, with_tensors: bool) -> Checkpoint:
    """The model alone, without a draft model."""
    document = read_config_document(folder, settings.hf_overrides)
    config = parse_config(document, folder, with_vision=not settings.language_model_only)
    quant_config = read_quant_config(document, folder)
    # Some tools drop the config's mention of the MTP head and keep its tensors.
    may_have_mtp = settings.wants_mtp and config.family == "qwen3_5"
    config = replace(config, has_mtp=may_have_mtp and (config.has_mtp or with_tensors))
    places = (document, document["text_config"])
    is_float16 = any(place.get(key) == "float16" for place in places for key in ("dtype", "torch_dtype"))
    if with_tensors:
        config, catalog = read_catalog(folder, config, quant_config, settings.quantization)
        is_float16 = catalog.stored[EMBEDDING].data.dtype == "F16"
    elif settings.load_format == "dummy":
        catalog = assume_catalog(config, quant_config, settings.quantization)
    else:
        config, catalog = predict_catalog(folder, config, quant_config, settings.quantization, may_have_mtp)
    return Checkpoint(str(folder), config, catalog, "float16" if is_float16 else "bfloat16")


def _predict(model: _Source, drafter: _Source | None, settings: EngineSettings) -> Checkpoint:
    problems = []

    def best_effort(source: _Source, read: Callable[[bool], _Opened]) -> _Opened:
        if settings.load_format != "dummy":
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


def _locate_all(settings: EngineSettings) -> tuple[_Source, _Source | None]:
    """The model, and the draft model if one will be used."""
    model = _locate(settings.model, settings.revision)
    if model.hub_name and settings.load_format != "dummy":
        hub.fetch_graphs(model.hub_name, model.folder, settings.wants_mtp, not settings.language_model_only)
    drafts = settings.num_speculative_tokens != 0
    return model, _locate(settings.draft_model, settings.draft_revision) if settings.draft_model and drafts else None


def _locate(name: str, revision: str | None) -> _Source:
    path = Path(name).expanduser()
    if name.lower().endswith(".gguf"):
        raise TandemError(f"{name}: GGUF files are not supported. {SUPPORTED}")
    if path.is_file():
        if path.name != "config.json":
            raise TandemError(f"{name} is a file. Name the folder that holds the model's config.json.")
        path = path.parent
    on_hub = not path.is_dir()
    if on_hub and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise TandemError(f"There is no folder {name}. Give a model's folder, or its name on the hub (owner/model).")
    folder = hub.fetch_descriptions(name, revision) if on_hub else path.absolute()
    if on_hub and "gguf" in name.lower() and not read_index(folder):  # Such a repository may have a config.json too.
        raise TandemError(f"{name}: GGUF files are not supported. {SUPPORTED}")
    refuse_other_kinds(name, folder)
    if not (folder / "config.json").exists():
        refuse_foreign_files(folder)
        nested = sorted(folder.glob("*/config.json")) + sorted(folder.glob("snapshots/*/config.json"))
        cure = f"Did you mean {nested[0].parent}?" if nested else "Name the folder of a Hugging Face checkpoint."
        raise TandemError(f"{name} has no config.json. {cure}")
    return _Source(folder, name if on_hub else None)
