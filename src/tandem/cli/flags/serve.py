"""Lists the flags of `tandem serve`, in the groups that `--help` and docs/flags.md show."""

from collections.abc import Callable
from typing import Any

from tandem.cli.flags.flag import Flag, Unneeded
from tandem.cli.flags.json_flags import config_overrides, generation_overrides, model_preset, template_defaults
from tandem.cli.flags.values import (
    choice,
    devices,
    hosts,
    integer,
    items,
    layer_counts,
    number,
    optional_path,
    path,
    size,
    word,
)
from tandem.errors import LOSSY_FIGURES

_FROM_TENSORS = Unneeded("the format is read from the checkpoint's tensors")
_STORED_FORMATS = ("gptq", "gptq_marlin", "awq", "awq_marlin", "auto-round", "auto_round", "inc", "compressed-tensors")


def _float_name(auto: str | None) -> Callable[[str], Any]:
    return choice("float32", "bfloat16", "float16", auto=auto, half="float16", float="float32")


def _context_length(text: str) -> int | None:
    return None if text.strip().lower() in ("auto", "-1") else size(text)


def _drafts(text: str) -> int | None:
    return None if text.strip().lower() == "auto" else integer(0)(text)


def _api_key(text: str) -> str:
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError("is empty, or holds a line break or outer spaces, which no client could send")
    return text


def _model(text: str) -> str:
    """Read the model. A leading `~` is expanded only when the folder is opened, as the text is also the served name."""
    expanded = path(text)
    return text if text.startswith("~") else expanded


def _template(text: str) -> str | None:
    return text if "{{" in text or "{%" in text else optional_path(text)


def _hub_token(text: str) -> str | Unneeded:
    if text.strip().lower() in ("true", "false"):
        return Unneeded("without a token, the hub's saved login is used")
    return word(text)


def _log_level(text: str) -> str:
    return choice("debug", "info", "warning", "error", trace="debug", critical="error")(text).upper()


MODEL = (
    Flag("--model MODEL", _model, "A folder, a GGUF file or a name on the hub; the same as the first argument"),
    Flag("--revision REF", word, "The branch, tag or commit on the hub"),
    Flag("--download-dir DIR", optional_path, "Where downloads are kept. Default: the hub's cache"),
    Flag("--hf-token TOKEN", _hub_token, "For gated models. HF_TOKEN keeps it out of the process list", secret=True),
    Flag(
        "--load-format FORMAT",
        choice("auto", "dummy", safetensors="auto", hf="auto", fastsafetensors="auto"),
        "auto, or dummy for random weights made from the config alone",
    ),
    Flag(
        "--quantization -q FORMAT",
        choice("fp8", "int8", "int4", sym_int4="int4", none=None, **dict.fromkeys(_STORED_FORMATS, _FROM_TENSORS)),
        "fp8, int8 or int4: convert 16-bit or 8-bit weights while loading. A packed checkpoint needs no flag. "
        f"Lossy: see {LOSSY_FIGURES}",
    ),
    Flag("--hf-overrides JSON", config_overrides, "Merged into config.json, for example to turn YaRN on"),
    Flag("--language-model-only", help="Leave the vision tower out"),
    Flag("--mmproj FILE", optional_path, "A GGUF model's vision tower. Default: the one matching file beside it"),
    Flag(
        "--mtp-file FILE", optional_path, "A GGUF model's separate MTP head. Default: a matching mtp-*.gguf beside it"
    ),
)

SPLIT = (
    Flag("--devices LIST", devices, "One for each rank: xpu:0,xpu:1 or cuda:0,cuda:0 or cpu,cpu. Default: the cards"),
    Flag("--tensor-parallel-size -tp N", integer(1), "Ranks that share each layer"),
    Flag("--pipeline-parallel-size -pp N", integer(1), "Stages that each hold a run of layers"),
    Flag("--data-parallel-size -dp N", integer(1), "Replicas: whole copies of the model, each on its own devices"),
    Flag("--layer-partition LIST", layer_counts, "Layers in each stage, such as 34,30. Default: balanced by bytes"),
    Flag(
        "--link LINK",
        choice("auto", "device", "host", "shm-polling", "shm", "shm-staged", "gloo"),
        "auto, device (XCCL or NCCL) or host (the fastest of shm-polling, shm, shm-staged and gloo, or name one)",
    ),
    Flag("--nnodes N", integer(1), "Machines that take part"),
    Flag("--node-rank N", integer(0), "This machine's number. Machine 0 serves HTTP"),
    Flag("--master-addr HOST", word, "Machine 0's address, on a network that you trust"),
    Flag("--master-port PORT", integer(1, 65535), "The port on which machines meet"),
)

ARITHMETIC = (
    Flag("--dtype TYPE", _float_name(None), "bfloat16, float16 or float32. Default: float32 on the CPU, else 16-bit"),
    Flag(
        "--kv-cache-dtype TYPE",
        choice("auto", "fp8", fp8_e4m3="fp8"),
        f"auto (as --dtype), or fp8 for twice the tokens. Lossy: see {LOSSY_FIGURES}",
    ),
    Flag("--mamba-ssm-cache-dtype TYPE", _float_name("float32"), "The DeltaNet state's type", field="state_dtype"),
    Flag("--fp8-activations", help="Use FP8 activations in steps of over 64 rows, on cards that can"),
    Flag(
        "--screen-head",
        help="Find the likeliest tokens with a 4-bit copy of the output head, and score those exactly. "
        "Default: on cards, where the copy fits and is faster",
    ),
    Flag("--kernels SET", choice("auto", "reference"), "auto (the fastest that pass their check) or reference"),
    Flag("--enforce-eager", help="Capture no graphs"),
)

MEMORY = (
    Flag("--max-model-len TOKENS", _context_length, "Prompt plus answer. Default: the longest that fits"),
    Flag("--allow-long-max-model-len", help="Allow a length beyond the config's"),
    Flag("--max-num-seqs N", integer(1), "The most requests that run at once; lowered to what fits"),
    Flag("--max-num-batched-tokens TOKENS", size, "Tokens in one step; longer prompts are cut into chunks"),
    Flag("--max-queued-requests N", integer(1), "Requests that may wait; more get a 429"),
    Flag("--gpu-memory-utilization SHARE", number(0, 1, exclusive=True), "The share of each card's memory to use"),
    Flag("--kv-cache-tokens TOKENS", size, "The KV pool's size. Default: the memory that is left"),
    Flag("--kv-cache-gb GB", number(0, exclusive=True), "The KV pool's size in GiB on each card"),
    Flag("--enable-prefix-caching", help="Reuse the work done on earlier prompts"),
    Flag("--prefix-snapshots N", integer(0), "Recurrent states that the prefix cache keeps on the cards"),
    Flag("--host-cache-gb GB", number(0), "Host memory for cache entries that leave the cards"),
    Flag(
        "--disk-cache DIR", optional_path, "Keep conversations in this folder, so that they outlast restarts and sleep"
    ),
    Flag("--disk-cache-gb GB", number(0, exclusive=True), "The most that --disk-cache holds, in GiB"),
    Flag("--disk-cache-daily-gb GB", number(0), "The most that --disk-cache writes in a day, in GiB"),
)

DRAFTS = (
    Flag("--num-speculative-tokens K", _drafts, "Drafts in a step; 0 is off. Default: follows load and acceptance"),
    Flag(
        "--draft-model MODEL",
        optional_path,
        "A DFlash2 model to draft with in place of MTP: a folder, or a name on the hub",
    ),
    Flag("--draft-revision REF", word, "The draft model's branch, tag or commit on the hub"),
    Flag(
        "--draft-quantization FORMAT",
        choice("none", "int8", "fp8", "int4"),
        "none, int8, fp8 or int4, for the draft model's 16-bit weights. Default: int8, and none on the CPU",
    ),
    Flag(
        "--max-copy-tokens N",
        integer(0),
        "The most drafts copied from the context in a step, for up to 64 streams; 0 is off. "
        "A copy passes 7 only while it is accepted. Default: 15 with a drafter whose depth is not fixed, else 0",
    ),
)

FAULTS = (
    Flag("--step-timeout SECONDS", number(0, exclusive=True), "Restart the workers when a step takes longer"),
    Flag("--canary-interval SECONDS", number(0), "Time between checks of known outputs; 0 is off"),
    Flag("--shutdown-timeout SECONDS", number(0), "How long running requests get after SIGTERM or Ctrl-C"),
)

SLEEP = (
    Flag("--idle-timeout SECONDS", number(0), "Free the cards after this long without a request; 0 is never"),
    Flag("--enable-sleep-mode", help="Let POST /sleep free the cards. The next request wakes the server"),
)

HTTP = (
    Flag("--host ADDRESS", word, "The address to listen on; 0.0.0.0 lets other machines in"),
    Flag("--port PORT", integer(0, 65535), "0 picks a free port"),
    Flag("--served-model-name NAME...", word, "Names that clients use. Default: MODEL", field="served_model_names"),
    Flag("--api-key KEY...", _api_key, "Keys that clients must send", field="api_keys", secret=True),
    Flag("--protect-metrics", help="Ask for the key on /metrics too"),
    Flag("--allowed-origins ORIGIN...", items, "Web origins that may call the API (CORS), or *"),
    Flag("--allowed-hosts NAME...", items, "Other names that a server on loopback with no key answers to, or *"),
    Flag("--heartbeat-seconds SECONDS", number(0, exclusive=True), "The longest that a stream stays silent"),
    Flag("--ssl-certfile FILE", optional_path, "Serve HTTPS with this certificate"),
    Flag("--ssl-keyfile FILE", optional_path, "The certificate's private key"),
    Flag("--enable-log-requests", help="Log a line for each request, never its text", field="log_requests"),
    Flag("--log-level LEVEL", _log_level, "debug, info, warning or error"),
    Flag("--log-file FILE", optional_path, "Append the log to this file too"),
)

CHAT = (
    Flag("--tokenizer MODEL", optional_path, "Take the tokenizer from another folder or hub name"),
    Flag("--chat-template TEMPLATE", _template, "A Jinja file, or the template's text"),
    Flag("--default-chat-template-kwargs JSON", template_defaults, 'Such as {"enable_thinking": false}'),
    Flag("--override-generation-config JSON", generation_overrides, 'Sampling defaults, such as {"temperature": 0.6}'),
    Flag(
        "--model-preset NAME=JSON...",
        model_preset,
        'A further model name with its own defaults, such as quick={"reasoning_effort": "none"}',
        field="model_presets",
    ),
    Flag("--seed N", integer(0, 2**63 - 1), "Makes the seeds of requests that bring none repeatable"),
    Flag("--enable-force-include-usage", help="Send usage in every stream", field="force_include_usage"),
    Flag("--guided-tools", help="Hold every tool call to its schema, as strict does"),
    Flag("--allowed-media-domains HOST...", hosts, "Hosts from which image URLs may be fetched"),
    Flag("--allowed-local-media-path DIR", optional_path, "A folder from which file: image URLs may be read"),
    Flag("--max-images N", integer(0), "Images in one request"),
    Flag("--max-image-pixels N", size, "Pixels in one image, before it is scaled"),
    Flag(
        "--request-memory-gb GB", number(0.1, 1024), "Host memory for all requests' bodies, tokens, images and logprobs"
    ),
)

GROUPS = {
    "Model": MODEL,
    "Cards and split": SPLIT,
    "Arithmetic": ARITHMETIC,
    "Memory and batching": MEMORY,
    "Drafts": DRAFTS,
    "Faults and shutdown": FAULTS,
    "Sleep": SLEEP,
    "HTTP and logs": HTTP,
    "Chat and images": CHAT,
}
