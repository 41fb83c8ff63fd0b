"""Translates OpenVINO Model Server's flags into those of `tandem serve`, or into values that `command.py` resolves."""

import re
from collections.abc import Callable
from typing import Any

from tandem.cli.flags.flag import Flag, Sets, Unneeded
from tandem.cli.flags.values import boolean, choice, integer, items, json_object, number, size, word
from tandem.cli.flags.vllm import only, unneeded

_PARSERS = "parsers are detected from the chat template"
_NO_GRPC = "there is no gRPC; HTTP is on --rest_port"


def _to(flag: str, read: Callable[[str], Any], *, unless: Any = None) -> Callable[[str], Sets]:
    """Return a reader that translates a value into a flag of `tandem serve`.

    The value `unless` is OVMS's way of saying "choose for me", and sets nothing.
    """

    def translate(text: str) -> Sets:
        value = read(text)
        if value == unless:
            return Sets()
        return Sets({flag: value if isinstance(value, bool | list) else str(value)})

    return translate


def _list(text: str) -> list[str]:
    return list(items(text))


def _target_device(text: str) -> tuple[str, ...]:
    """Return each rank's device in OpenVINO's words, or nothing to let Tandem choose."""
    name = text.strip().upper()
    if name in ("AUTO", "HETERO", "HETERO:GPU"):
        return ()
    targets = tuple("GPU.0" if part == "GPU" else part for part in items(name.removeprefix("HETERO:")))
    if set(targets) != {"CPU"} and not all(re.fullmatch(r"GPU\.[0-9]+", part) for part in targets):
        raise ValueError("is not supported; use AUTO, CPU, GPU, GPU.N, or HETERO: with GPUs only or CPUs only")
    return targets


def _plugin_config(text: str) -> Unneeded:
    json_object(text or "{}")
    return Unneeded("apart from the distribution policy and the KV precision, it tunes OpenVINO's own code")


MODEL = (
    Flag("--model_path DIR", word, "The model's folder"),
    Flag("--model_name NAME", word, "The name that clients use. Default: the folder's"),
    Flag("--config_path FILE", word, "An OVMS config.json; with several models in it, --model_name picks one"),
    Flag("--source_model NAME", word, "A model on the hub, kept under --model_repository_path"),
    Flag("--model_repository_path DIR", word, "Default: OVMS_MODEL_REPOSITORY_PATH, else the hub's cache"),
    Flag("--configure", help="Save the generation flags beside the model, and exit"),
    Flag("--pull", help="Download --source_model, save the generation flags, and exit"),
    Flag("--overwrite_models", help="Replace flags that were saved before. graph.pbtxt is never written"),
)

SERVER = (
    Flag("--rest_port PORT", _to("--port", integer(0, 65535)), "The HTTP port. Default: 8000"),
    Flag("--rest_bind_address ADDRESS", _to("--host", word), "Default: 127.0.0.1, where OVMS takes 0.0.0.0"),
    Flag("--api_key_file FILE", word, "A file whose first line is the key. Default: the variable API_KEY"),
    Flag("--idle_unload_timeout_seconds N", _to("--idle-timeout", integer(0)), "Free the cards when idle; 0 is never"),
    Flag("--log_level LEVEL", _to("--log-level", word), "DEBUG, INFO, WARNING or ERROR"),
    Flag("--log_path FILE", _to("--log-file", word), "Append the log to this file too"),
    Flag("--allowed_origins LIST", _to("--allowed-origins", _list), "Web origins that may call the API"),
    Flag("--allowed_media_domains LIST", _to("--allowed-media-domains", _list), "Hosts for image URLs"),
    Flag("--allowed_local_media_path DIR", _to("--allowed-local-media-path", word), "A folder for image files"),
    Flag("--max_image_decode_pixels N", _to("--max-image-pixels", size), "Pixels in one image"),
)

GENERATION = (
    Flag("--target_device DEVICE", _target_device, "GPU, GPU.1, CPU, HETERO:GPU.0,GPU.1 or HETERO:CPU,CPU"),
    Flag(
        "--model_distribution_policy POLICY",
        choice(tensor_parallel="--tensor-parallel-size", pipeline_parallel="--pipeline-parallel-size"),
        "TENSOR_PARALLEL or PIPELINE_PARALLEL. Default: tensor parallel if the link is proved",
    ),
    # OVMS writes 256 into every graph as a mere ceiling. Here each sequence reserves a recurrent state.
    Flag("--max_num_seqs N", _to("--max-num-seqs", integer(1), unless=256), "256, OVMS's default, lets Tandem choose"),
    Flag("--max_num_batched_tokens N", _to("--max-num-batched-tokens", size), "Tokens in one step"),
    Flag("--cache_size GB", _to("--kv-cache-gb", number(0), unless=0), "The KV pool; 0 takes the memory that is left"),
    Flag("--enable_prefix_caching [BOOL]", _to("--enable-prefix-caching", boolean), "Default: true"),
    Flag(
        "--kv_cache_precision TYPE",
        _to("--kv-cache-dtype", choice(u8="fp8", f16="auto", bf16="auto", f32="auto")),
        "u8 gives an 8-bit cache, which is FP8 here",
    ),
    Flag("--enable_tool_guided_generation [BOOL]", _to("--guided-tools", boolean), "Hold tool calls to their schemas"),
)

DRAFT = (
    Flag("--draft_model_path DIR", word, "The model itself, for its MTP head, which is on by default anyway"),
    Flag("--draft_source_model NAME", word, "The same as --source_model"),
)

UNNEEDED = (
    only("--task TASK", ("text_generation",), "text generation is all that is served", "only text_generation is"),
    only("--tool_parser NAME", ("qwen3coder", "hermes3"), _PARSERS, "only qwen3coder and hermes3 calls are parsed"),
    only("--reasoning_parser NAME", ("qwen3",), _PARSERS, "only qwen3's <think> tags are parsed"),
    Flag("--plugin_config JSON", _plugin_config, "MODEL_DISTRIBUTION_POLICY and KV_CACHE_PRECISION are honoured"),
    *unneeded(_NO_GRPC, "--port PORT", "--grpc_bind_address ADDRESS", "--grpc_workers N"),
    *unneeded("/metrics always carries every series", "--metrics_enable [BOOL]", "--metrics_list LIST"),
    *unneeded("batching is always continuous and chunked", "--pipeline_type TYPE", "--dynamic_split_fuse [BOOL]"),
    *unneeded("batching is always continuous and chunked", "--rest_workers N", "--max_prompt_len N"),
    *unneeded("the MTP head runs with the last stage", "--draft_device DEVICE"),
    *unneeded("snapshots are taken where conversations resume", "--cache_interval_multiplier N"),
    *unneeded("start-up results are remembered in TANDEM_CACHE_DIR", "--cache_dir DIR"),
    *unneeded("the model is read once", "--file_system_poll_wait_seconds N"),
    *unneeded("the API needs only --allowed_origins", "--allowed_methods LIST", "--allowed_headers LIST"),
)
