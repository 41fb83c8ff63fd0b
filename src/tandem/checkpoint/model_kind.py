"""Recognises LoRA adapters and embedding models, which Tandem does not serve, and says what to do with them."""

import re
from pathlib import Path

from tandem.checkpoint.files import read_optional_json
from tandem.errors import TandemError
from tandem.files import read_text

_ENCODER = re.compile(r"(?i)bert|For(Sequence|Token)Classification|ForMaskedLM")


def refuse_other_kinds(name: str, folder: Path) -> None:
    """Raise TandemError if `folder` holds something other than a whole model that generates text."""
    if _is_adapter(folder):
        base = read_optional_json(folder / "adapter_config.json").get("base_model_name_or_path") or "its base model"
        raise TandemError(
            f"{name} is a LoRA adapter, and Tandem does not load adapters. Merge it into {base} with PEFT's "
            "merge_and_unload(), save the model and its tokenizer with save_pretrained(), and serve that folder."
        )
    if _is_embedding_model(folder):
        raise TandemError(
            f"{name} is an embedding, reranking or classification model, and Tandem only generates text. "
            "Serve it on another port with OpenVINO Model Server, llama.cpp or vLLM."
        )


def _is_adapter(folder: Path) -> bool:
    """Return whether the folder has an adapter and no whole model. Some trainers save the base's config.json too."""
    if not (folder / "adapter_config.json").exists():
        return False
    weights = [*folder.glob("*.safetensors*"), *folder.glob("*.bin")]
    if weights:
        return all(path.name.startswith(("adapter", "training_args")) for path in weights)
    return not (folder / "config.json").exists()


def _is_embedding_model(folder: Path) -> bool:
    # Qwen's embedding models have the config.json of a generating model. Only sentence-transformers' file shows it.
    modules = folder / "modules.json"
    if modules.is_file() and "Pooling" in read_text(modules):
        return True
    config = read_optional_json(folder / "config.json")
    return bool(_ENCODER.search(f"{config.get('model_type')} {config.get('architectures')}"))
