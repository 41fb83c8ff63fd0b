"""Opens the checkpoint that the user named: a folder, or a model on the hub."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from tandem.checkpoint import hub
from tandem.checkpoint.catalog import Catalog, assume_catalog, has_weights, read_catalog, refuse_foreign_files
from tandem.checkpoint.hf_config import parse_config, read_config_document
from tandem.checkpoint.params import EMBEDDING
from tandem.checkpoint.quant_config import SUPPORTED, read_quant_config
from tandem.contracts.model_config import ModelConfig
from tandem.errors import TandemError
from tandem.settings import EngineSettings, FloatName


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    config: ModelConfig
    """`has_mtp` and `vision` say what will be served, given the settings and the tensors present."""
    catalog: Catalog
    half_type: FloatName
    """The 16-bit type that the weights were saved in."""

    @property
    def weight_format(self) -> str:
        """For people: `fp8`, `int4`, `bfloat16`."""
        return "+".join(sorted(self.catalog.quantizations)) or self.half_type


def open_checkpoint(settings: EngineSettings) -> Checkpoint:
    """Downloads what is missing, and checks every tensor's place, type and shape. Reads no weights."""
    folder, on_hub = _locate(settings)
    described = read_folder(folder, settings, with_tensors=False)
    if settings.load_format == "dummy":
        return described
    if on_hub:
        with_mtp = settings.num_speculative_tokens != 0
        hub.fetch_weights(settings.model, folder, with_mtp, described.config.vision is not None)
    return read_folder(folder, settings, with_tensors=True)


def open_config(settings: EngineSettings) -> Checkpoint:
    """For planning: downloads no weights, and uses the tensors' headers only if all are there already."""
    folder, _ = _locate(settings)
    described = read_folder(folder, settings, with_tensors=False)
    if settings.load_format == "dummy" or not has_weights(folder):
        return described
    try:
        return read_folder(folder, settings, with_tensors=True)
    except TandemError:
        return described  # Such as a clone without its large files, or a download under way.


def read_folder(folder: Path, settings: EngineSettings, with_tensors: bool) -> Checkpoint:
    document = read_config_document(folder, settings.hf_overrides)
    config = parse_config(document, folder, with_vision=not settings.language_model_only)
    quant_config = read_quant_config(document, folder)
    drafts = settings.num_speculative_tokens != 0
    if with_tensors:
        # Some tools drop the config's mention of the MTP head and keep its tensors.
        config = replace(config, has_mtp=drafts and config.family == "qwen3_5")
        config, catalog = read_catalog(folder, config, quant_config, settings.quantization)
        is_float16 = catalog.stored[EMBEDDING].data.dtype == "F16"
    else:
        config = replace(config, has_mtp=drafts and config.has_mtp)
        catalog = assume_catalog(config, quant_config, settings.quantization)
        places = (document, document["text_config"])
        is_float16 = any(place.get(key) == "float16" for place in places for key in ("dtype", "torch_dtype"))
    return Checkpoint(str(folder), config, catalog, "float16" if is_float16 else "bfloat16")


def _locate(settings: EngineSettings) -> tuple[Path, bool]:
    """The model's folder, and whether it is the hub's."""
    name = settings.model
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
    folder = hub.fetch_descriptions(name, settings.revision) if on_hub else path.absolute()
    if not (folder / "config.json").exists():
        refuse_foreign_files(folder)
        if on_hub and "gguf" in name.lower():
            raise TandemError(f"{name}: GGUF files are not supported. {SUPPORTED}")
        nested = sorted(folder.glob("*/config.json")) + sorted(folder.glob("snapshots/*/config.json"))
        cure = f"Did you mean {nested[0].parent}?" if nested else "Name the folder of a Hugging Face checkpoint."
        raise TandemError(f"{name} has no config.json. {cure}")
    return folder, on_hub
