"""Reads the flags whose value is a JSON object, so that no key is dropped in silence.

Each key is honoured, named in the log as unnecessary, or refused with the nearest right spelling.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tandem.cli.flags.flag import Sets, Unneeded
from tandem.cli.flags.values import integer, json_object, path
from tandem.errors import misspelling, nearest

GRAPHS = "graphs are captured for the sizes in use, and nothing goes through torch.compile"
GENERATION_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("do_sample", "max_new_tokens"),
)
_TRANSFORMERS_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "transformers_version")
_NOT_GENERATION_KEYS = {
    **dict.fromkeys(("enable_thinking", "preserve_thinking", "reasoning_effort"), "--default-chat-template-kwargs"),
    "chat_template_kwargs": "--default-chat-template-kwargs",
    "seed": "--seed",
}
_MTP_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp")
_DRAFT_MODEL_KEYS = ("model", "revision", "quantization")
_DRAFT_TUNING_KEYS = (
    *("draft_sample_method", "rejection_sample_method", "use_local_argmax_reduction", "parallel_drafting"),
    *("draft_tensor_parallel_size", "draft_load_config", "code_revision", "max_model_len", "kv_cache_dtype"),
    *("attention_backend", "moe_backend", "enforce_eager", "disable_padded_drafter_batch", "disable_logprobs"),
    *("disable_by_batch_size", "num_speculative_tokens_per_batch_size", "enable_adaptive_verification"),
    *("prompt_lookup_min", "prompt_lookup_max", "speculative_token_tree"),
)
_NO_VIDEO = "video and audio are not served"


def generation_overrides(text: str) -> Sets:
    """Read --override-generation-config."""
    config = json_object(text)
    _refuse_misplaced(config, _NOT_GENERATION_KEYS)
    _refuse_unknown(config, honoured=GENERATION_KEYS, tolerated=_TRANSFORMERS_KEYS)
    sets = Sets(override_generation_config=config)
    sets.name_unneeded(config.keys() & _TRANSFORMERS_KEYS, "only sampling defaults are taken from this flag")
    return sets


def template_defaults(text: str) -> dict[str, Any]:
    """Read --default-chat-template-kwargs. The keys are compared with the template's variables when it is loaded."""
    arguments = json_object(text)
    _refuse_misplaced(arguments, dict.fromkeys(GENERATION_KEYS, "--override-generation-config"))
    for key in arguments:
        if not key.isidentifier():
            spelling = re.sub(r"\W+", "_", key.strip())
            raise ValueError(f"has the key {key!r}, which no template can read. Did you mean {spelling}?")
    return arguments


def model_preset(text: str) -> tuple[tuple[str, dict[str, Any]]]:
    """Read one value of --model-preset, which is a name, `=` and a JSON object."""
    from tandem.api.defaults.presets import read_preset  # It imports FastAPI, which `--help` does not need.

    name, _, document = (part.strip() for part in text.partition("="))
    if not name or not name.isprintable() or "{" in name or not document:
        raise ValueError('is not a name with its defaults, such as quick={"reasoning_effort": "none"}')
    try:
        fields = json_object(document)
    except ValueError:
        raise ValueError("has no JSON object after the =. If the shell removed its quotes, use --config") from None
    read_preset(fields)
    return ((name, fields),)


def config_overrides(text: str) -> Sets:
    """Read --hf-overrides. A config.json has many keys that Tandem does not read, so an unknown key is only logged."""
    from tandem.checkpoint.hf_config import overridable_keys  # It imports NumPy, which `--help` does not need.

    overrides = json_object(text)
    known = overridable_keys()
    unread = []

    def check(fields: dict[str, Any], section: str, prefix: str) -> None:
        for key, value in fields.items():
            if key in known[section]:
                if key in known and isinstance(value, dict):
                    check(value, key, f"{prefix}{key}.")
                continue
            if key in known["rope_parameters"]:
                raise ValueError(f"has the key {prefix + key!r}, which belongs inside rope_parameters")
            if section.startswith("rope_") and key in known[""]:
                raise ValueError(f"has the key {prefix + key!r}, which belongs at the top level")
            if not key.endswith("_token_id") and (hint := misspelling(key, known[section])):
                raise ValueError(f"has the unknown key {prefix + key!r}.{hint}")
            unread.append(prefix + key)

    check(overrides, section="", prefix="")
    sets = Sets(hf_overrides=overrides)
    sets.name_unneeded(unread, "Tandem reads no such key of config.json")
    return sets


def speculative_config(text: str) -> Sets:
    """Read vLLM's --speculative-config."""
    config = {key: value for key, value in json_object(text).items() if value is not None}
    method = _draft_method(config)
    if config.get("rejection_sample_method") == "synthetic":
        raise ValueError("would change results: drafts are always verified here. Remove rejection_sample_method")
    honoured = ("method", "num_speculative_tokens", *_DRAFT_MODEL_KEYS)
    _refuse_unknown(config, honoured=honoured, tolerated=_DRAFT_TUNING_KEYS)
    if method == "dflash":
        sets = _draft_model(config)
    else:
        sets = Sets()
        sets.name_unneeded(config.keys() & _DRAFT_MODEL_KEYS, f"{method} drafts use no draft model")
    sets.name_unneeded(config.keys() & _DRAFT_TUNING_KEYS, "they tune vLLM's own drafting")
    if "num_speculative_tokens" in config:
        try:
            depth = integer(0)(str(config["num_speculative_tokens"]))
        except ValueError as error:
            raise ValueError(f"has a num_speculative_tokens that {error}") from None
        sets["max_copy_tokens" if method == "ngram" else "num_speculative_tokens"] = depth
    return sets


def compilation_config(text: str) -> Sets | Unneeded:
    """Read vLLM's --compilation-config, which is a JSON object or an optimisation level."""
    config = {} if text.strip().isdigit() else json_object(text)
    others = config.keys() - {"cudagraph_mode"}
    for key in sorted(others):
        if hint := misspelling(key, ["cudagraph_mode"]):
            raise ValueError(f"has the unknown key {key!r}.{hint}")
    if "cudagraph_mode" not in config or str(config["cudagraph_mode"]).upper() not in ("NONE", "0"):
        return Unneeded(GRAPHS)
    sets = Sets(enforce_eager=True)
    sets.name_unneeded(others, GRAPHS)
    return sets


def media_limits(text: str) -> Sets | Unneeded:
    """Read vLLM's --limit-mm-per-prompt, which is a JSON object or pairs such as `image=2,video=0`."""
    is_pairs = re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text)
    limits = dict(pair.split("=") for pair in text.split(",")) if is_pairs else json_object(text)
    _refuse_unknown(limits, honoured=["image"], tolerated=["video", "audio"])
    if "image" not in limits:
        return Unneeded(_NO_VIDEO)
    image = limits["image"] if isinstance(limits["image"], dict) else {"count": limits["image"]}
    _refuse_unknown(image, honoured=["count"], tolerated=["width", "height"])
    count = integer(0)(str(image.get("count")))
    sets = Sets(max_images=count) if count else Sets(language_model_only=True)
    sets.name_unneeded(limits.keys() - {"image"}, _NO_VIDEO)
    sets.name_unneeded([f"image.{key}" for key in image.keys() - {"count"}], "--max-image-pixels limits an image")
    return sets


def reasoning_config(text: str) -> Unneeded:
    """Read vLLM's --reasoning-config."""
    config = json_object(text)
    stock = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>", "reasoning_parser": "qwen3"}
    _refuse_unknown(config, honoured=stock)
    if any(str(value).strip() != stock[key] for key, value in config.items()):
        raise ValueError("would change results: thinking always starts with <think> and ends with </think> here")
    return Unneeded("thinking budgets work without it")


def _draft_method(config: dict[str, Any]) -> str:
    """Return the method that `config` names. As in vLLM, a draft model's name implies the method."""
    if config.get("method"):
        method = str(config["method"]).lower()
    elif config.get("model"):
        method = "dflash" if "dflash" in str(config["model"]).lower() else "draft_model"
    else:
        method = "mtp"
    if method not in (*_MTP_METHODS, "dflash", "ngram"):
        raise ValueError(f'asks for {method} drafts; use "method": "mtp", or "dflash" with a DFlash2 model')
    return method


def _draft_model(config: dict[str, Any]) -> Sets:
    model = config.get("model")
    if not isinstance(model, str) or not model.strip():
        raise ValueError('asks for dflash drafts, but names no "model" to draft with')
    sets = Sets(draft_model=path(model))
    if "revision" in config:
        sets["draft_revision"] = str(config["revision"])
    if config.get("quantization") in ("fp8", "int8", "int4"):
        sets["draft_quantization"] = config["quantization"]
    elif "quantization" in config:
        sets.name_unneeded(["quantization"], "the format is read from the checkpoint's tensors")
    return sets


def _refuse_unknown(given: Mapping[str, Any], honoured: Collection[str], tolerated: Collection[str] = ()) -> None:
    """Raise one ValueError that names every unknown key, so that the user can correct all of them at once."""
    known = [*honoured, *tolerated]
    problems = [f"the unknown key {key!r}.{nearest(key, known)}" for key in given if key not in known]
    if problems:
        raise ValueError(f"has {' It also has '.join(problems)} The keys that count are {', '.join(honoured)}")


def _refuse_misplaced(given: Mapping[str, Any], flag_by_key: Mapping[str, str]) -> None:
    for key in given:
        if flag := flag_by_key.get(key.replace("-", "_")):
            raise ValueError(f"has the key {key!r}, which belongs in {flag}")
