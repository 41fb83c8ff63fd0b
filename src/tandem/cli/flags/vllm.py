"""vLLM's flags that Tandem has no twin for: translated, unnecessary here, or refused because results would differ."""

import re
from collections.abc import Callable
from typing import Any

from tandem.cli.flags import json_flags
from tandem.cli.flags.flag import Flag, Sets, Unneeded
from tandem.cli.flags.values import boolean, number, size
from tandem.errors import LOSSY_FIGURES

_KERNELS = "kernels are checked and chosen at start-up"
_PAGES = "pages and snapshots are sized automatically"
_ALWAYS = "this is always done"
_WORKERS = "there is always one worker process for each rank"
_PARSERS = "parsers are detected from the chat template"
_LOGS = "prompts are never logged, and --log-level sets the rest"
_NO_CODE = "no code from a checkpoint is ever run"
_IMAGES = "image encoding and its cache need no tuning"


def _generation_config(text: str) -> Sets | Unneeded:
    if text == "auto":
        return Unneeded("the model's generation_config.json is used by default")
    if text != "vllm":
        raise ValueError("is not supported; put that folder's values in --override-generation-config")
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    return Sets(override_generation_config=neutral | {"presence_penalty": 0.0})


def unneeded(reason: str, *spellings: str) -> tuple[Flag, ...]:
    return tuple(Flag(spelling, lambda _: Unneeded(reason), reason) for spelling in spellings)


def only(spelling: str, harmless: tuple[str, ...], reason: str, otherwise: str) -> Flag:
    """Return a flag that changes nothing with one of the `harmless` values, and is refused with any other."""

    def read(text: str) -> Unneeded:
        if re.sub(r"\.0+$", "", text.strip().lower()) not in harmless:
            raise ValueError(f"is not supported: {otherwise}")
        return Unneeded(reason)

    return Flag(spelling, read, f"{reason} (accepts {', '.join(harmless)})")


def _refused(cure: str, *spellings: str) -> tuple[Flag, ...]:
    def read(value: str | bool) -> Unneeded:
        if value is False:
            return Unneeded("it is always off")
        raise ValueError(f"is not supported: {cure}")

    return tuple(Flag(spelling, read, cure) for spelling in spellings)


def _as(setting: str, read: Callable[[Any], Any]) -> Callable[[Any], Sets]:
    return lambda value: Sets({setting: read(value)})


TRANSLATED = (
    Flag(
        "--speculative-config -sc JSON",
        json_flags.speculative_config,
        "mtp sets the draft depth; dflash also --draft-model; ngram sets --max-copy-tokens",
    ),
    Flag("--compilation-config -cc -O JSON", json_flags.compilation_config, "cudagraph_mode NONE sets --enforce-eager"),
    Flag(
        "--limit-mm-per-prompt JSON", json_flags.media_limits, "image sets --max-images; 0 sets --language-model-only"
    ),
    Flag("--generation-config SOURCE", _generation_config, "vllm sets neutral sampling defaults"),
    Flag("--kv-cache-memory-bytes BYTES", _as("kv_cache_gb", lambda text: size(text) / 2**30), "sets --kv-cache-gb"),
    Flag("--kv-offloading-size GB", _as("host_cache_gb", number(0)), "sets --host-cache-gb"),
    Flag("--disable-log-requests", _as("log_requests", lambda on: not on), "sets --no-enable-log-requests"),
)

UNNEEDED = (
    *unneeded(_ALWAYS, "--enable-auto-tool-choice", "--enable-prompt-tokens-details", "--enable-per-request-metrics"),
    *unneeded(_ALWAYS, "--enable-reasoning", "--use-tqdm-on-load"),
    *unneeded("prompts are always chunked, and steps overlap", "--enable-chunked-prefill", "--async-scheduling"),
    *unneeded("long prompts never hold up short ones", "--long-prefill-token-threshold N"),
    *unneeded("long prompts never hold up short ones", "--max-num-partial-prefills N", "--scheduling-policy POLICY"),
    *unneeded(_PAGES, "--block-size N", "--mamba-block-size N", "--mamba-cache-mode MODE", "--swap-space GB"),
    *unneeded(_PAGES, "--prefix-caching-hash-algo NAME", "--disable-hybrid-kv-cache-manager"),
    *unneeded(_PAGES, "--kv-offloading-backend NAME"),
    *unneeded(
        json_flags.GRAPHS, "--max-cudagraph-capture-size N", "--cudagraph-capture-sizes N...", "--optimization-level N"
    ),
    *unneeded(json_flags.GRAPHS, "--max-seq-len-to-capture N", "--performance-mode MODE"),
    *unneeded(_KERNELS, "--attention-backend NAME", "--attention-config JSON", "--gdn-prefill-backend NAME"),
    *unneeded(_KERNELS, "--disable-cascade-attn", "--enable-flashinfer-autotune"),
    *unneeded("the link between cards is probed at start-up; see --link", "--disable-custom-all-reduce"),
    *unneeded(_WORKERS, "--distributed-executor-backend NAME", "--api-server-count N", "--headless"),
    *unneeded("weights are always streamed in small pieces", "--safetensors-load-strategy NAME"),
    *unneeded("weights are always streamed in small pieces", "--max-parallel-loading-workers N"),
    *unneeded(_NO_CODE, "--trust-remote-code"),
    *unneeded("the supported models have no sliding window", "--disable-sliding-window"),
    *unneeded("structured output always uses llguidance", "--guided-decoding-backend NAME"),
    *unneeded(_IMAGES, "--mm-processor-cache-gb GB", "--mm-processor-cache-type TYPE", "--mm-encoder-tp-mode MODE"),
    *unneeded(_IMAGES, "--skip-mm-profiling", "--mm-encoder-attn-backend NAME"),
    *unneeded("/metrics always carries every series", "--kv-cache-metrics", "--enable-server-load-tracking"),
    *unneeded(_LOGS, "--disable-log-stats", "--disable-uvicorn-access-log", "--uvicorn-log-level LEVEL"),
    *unneeded(_LOGS, "--max-log-len N"),
    *unneeded("the form of message content is detected", "--chat-template-content-format FORMAT"),
    Flag(
        "--reasoning-config JSON",
        json_flags.reasoning_config,
        "thinking budgets work without it (accepts the stock tags)",
    ),
    only(
        "--tool-call-parser NAME",
        ("qwen3_coder", "qwen3_xml", "hermes"),
        _PARSERS,
        "only Qwen's XML and JSON tool calls are parsed",
    ),
    only("--reasoning-parser NAME", ("qwen3", "deepseek_r1"), _PARSERS, "only <think> tags are parsed"),
    only(
        "--cpu-offload-gb GB",
        ("0",),
        "weights stay on the cards",
        f"try more cards, or --quantization (lossy: see {LOSSY_FIGURES})",
    ),
    only("--tokenizer-mode MODE", ("auto", "hf"), "tokenizer.json is used", "only tokenizer.json is read"),
    only("--mamba-cache-dtype TYPE", ("auto",), _PAGES, "--mamba-ssm-cache-dtype sets the state's type"),
    only("--runner KIND", ("auto", "generate"), "text generation is all that is served", "only generation is served"),
    only("--task KIND", ("auto", "generate"), "text generation is all that is served", "only generation is served"),
    only("--device KIND", ("auto", "xpu", "cuda"), "cards are found automatically", "use --devices"),
    only("--logprobs-mode MODE", ("raw_logprobs",), "it is the default", "logprobs are always the model's own"),
)

REFUSED = (
    *_refused(
        "merge the adapter into the weights, with PEFT's merge_and_unload()",
        "--enable-lora",
        "--lora-modules NAME...",
        "--max-lora-rank N",
    ),
    *_refused("tensor parallel divides every expert; use --tensor-parallel-size", "--enable-expert-parallel"),
    *_refused("give rope_parameters in --hf-overrides", "--rope-scaling JSON", "--rope-theta N"),
    *_refused("set the pixel limits in the model's preprocessor_config.json", "--mm-processor-kwargs JSON"),
    *_refused("no plug-in code is loaded", "--logits-processors NAME...", "--tool-parser-plugin FILE"),
    *_refused("no plug-in code is loaded", "--middleware NAME", "--reasoning-parser-plugin FILE"),
    *_refused("--host-cache-gb keeps the cache in host memory", "--kv-transfer-config JSON"),
    *_refused("an FP8 cache needs no calibration here; remove the flag", "--calculate-kv-scales"),
    *_refused("put a reverse proxy in front", "--root-path PATH", "--uds PATH", "--ssl-ca-certs FILE"),
    *_refused("--guided-tools holds tool calls to their schemas", "--structured-outputs-config JSON"),
)

ENVIRONMENT: dict[str, tuple[str, Callable[[str], Any]]] = {
    "TANDEM_API_KEY": ("--api-key", lambda text: [text]),
    "VLLM_API_KEY": ("--api-key", lambda text: [text]),
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": ("--allow-long-max-model-len", boolean),
    "VLLM_PP_LAYER_PARTITION": ("--layer-partition", str),
    "VLLM_LOGGING_LEVEL": ("--log-level", str),
}
"""Variables that stand for a flag which is not given. Of two for one flag, the earlier wins."""
