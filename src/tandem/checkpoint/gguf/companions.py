"""Finds the files that go with a GGUF model: its vision tower (`mmproj`), and its MTP head if that is separate."""

import re
from collections.abc import Callable
from pathlib import Path

from tandem.checkpoint.gguf.header import Header, read_header
from tandem.checkpoint.gguf.locate import is_mtp_name, is_tower_name, names_in
from tandem.contracts.model_config import ModelConfig
from tandem.errors import TandemError
from tandem.settings import EngineSettings

_Mismatch = Callable[[Header], str | None]
"""Returns why a file does not fit the model, or None if the file fits."""


def find_tower(model: Header, config: ModelConfig, settings: EngineSettings) -> tuple[Header | None, list[str]]:
    """Return the vision tower's file if images will be served, and notes on the files that were passed over."""

    def mismatch(tower: Header) -> str | None:
        if config.family != "qwen3_5":
            return f"{model.architecture} models are served without images"
        if tower.fields.get("clip.projector_type") != "qwen3vl_merger":
            return "it is not a Qwen vision tower (`clip.projector_type` is not qwen3vl_merger)"
        width = tower.fields.get("clip.vision.projection_dim")
        if width != config.hidden_size:
            return f"it is for a model of width {width}, and this model's width is {config.hidden_size}"
        return None

    if settings.language_model_only:
        return None, []
    if settings.mmproj:
        return _named(model, "--mmproj", settings.mmproj, mismatch), []
    fitting = _beside(model, is_tower_name, mismatch)
    tower = _only_own(model, fitting, "--mmproj", "--language-model-only")
    if tower or not fitting:
        return tower, []
    return None, [f"Images are off: {fitting[0].path.name} names another model. To use that file, pass --mmproj."]


def find_mtp(model: Header, config: ModelConfig, settings: EngineSettings) -> Header | None:
    """Return the file that holds the MTP head, which may be the model's own file, or None if no head will be used."""

    def mismatch(head: Header) -> str | None:
        if head.architecture != model.architecture or config.family != "qwen3_5":
            return f"it is of the architecture {head.architecture}, and holds no MTP head for {model.architecture}"
        projection = head.tensors.get(f"blk.{len(config.layers)}.nextn.eh_proj.weight")
        if projection is None or projection.shape[0] != config.hidden_size:
            return f"it has no MTP head for a model of {len(config.layers)} layers and width {config.hidden_size}"
        return None

    if not settings.wants_mtp:
        return None
    if settings.mtp_file:
        return _named(model, "--mtp-file", settings.mtp_file, mismatch)
    if mismatch(model) is None:
        return model
    return _only_own(model, _beside(model, is_mtp_name, mismatch), "--mtp-file", "--num-speculative-tokens 0")


def _named(model: Header, flag: str, name: str, mismatch: _Mismatch) -> Header:
    """Read the file that a flag names: a path, or a name beside the model. A hub model may lie in a subfolder."""
    places = (Path(name).expanduser(), model.path.parent / name, model.path.parent.parent / name)
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise TandemError(f"{flag} {name}: there is no such file, here or beside {model.path}.")
    header = read_header(path)
    if problem := mismatch(header):
        raise TandemError(f"{flag} {name} does not fit {model.path.name}: {problem}.")
    return header


def _beside(model: Header, is_candidate: Callable[[str], bool], mismatch: _Mismatch) -> list[Header]:
    """Return the files in the model's folder whose sizes fit the model."""
    folder = model.path.parent
    headers = (read_header(folder / name) for name in names_in(folder) if is_candidate(name))
    return [header for header in headers if mismatch(header) is None]


def _only_own(model: Header, fitting: list[Header], flag: str, without: str) -> Header | None:
    """Return the one file that was made from this model. Two versions of a model can have the same sizes."""
    own = [header for header in fitting if _model_name(header) == _model_name(model)]
    if len(own) > 1:
        names = ", ".join(header.path.name for header in own)
        raise TandemError(f"Several files fit {model.path}: {names}. Choose one with {flag}, or pass {without}.")
    return own[0] if own else None


def _model_name(header: Header) -> str:
    return re.sub(r"[\W_]", "", header.get("general.name", str, "")).lower()
