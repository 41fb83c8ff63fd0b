import dataclasses
import json
import shlex
import subprocess
import sys

import pytest

from tandem.cli.flags.serve import GROUPS
from tandem.cli.launch import ProcessSettings, launch_parser, parse_launch
from tandem.cli.main import COMMANDS, UsageError, main
from tandem.settings import EngineSettings, ServerSettings


def parse(line, *more, **environment):
    return parse_launch(launch_parser("tandem serve", ""), [*shlex.split(line), *map(str, more)], environment)


def settings(launch):
    merged = vars(launch.engine) | vars(launch.server) | vars(launch.process)
    return {name: value for name, value in merged.items() if name != "launch_arguments"}


def changes(launch):
    plain = settings(parse("m"))
    return {name: value for name, value in settings(launch).items() if value != plain[name]}


def test_every_setting_has_a_flag_and_every_flag_a_setting():
    kinds = (EngineSettings, ServerSettings, ProcessSettings)
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)} - {"launch_arguments"}
    assert {flag.setting for group in GROUPS.values() for flag in group} == fields


def test_no_flags_give_the_defaults():
    assert parse("m").engine == EngineSettings("m")
    assert parse("m").server == ServerSettings(launch_arguments=("serve", "m"))


@pytest.mark.parametrize(
    "spelling",
    ["-tp 2", "-tp=2", "-tp2", "--tensor-parallel-size=2", "--tensor_parallel_size 2", "--tensor_par 2", "-tp 4 -tp 2"],
)
def test_spellings_of_one_flag(spelling):
    assert changes(parse(f"m {spelling}")) == changes(parse(f"{spelling} m")) == {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpu-memory-util 0.95", {"gpu_memory_utilization": 0.95}),
        ("--max-model-len 32K --kv-cache-tokens 1.5k", {"max_model_len": 32768, "kv_cache_tokens": 1500}),
        ("--max-model-len -1 --dtype auto --kv-cache-dtype auto", {}),
        ("--dtype half --mamba-ssm-cache-dtype bfloat16", {"dtype": "float16", "state_dtype": "bfloat16"}),
        ("--kv-cache-dtype fp8_e4m3 -q sym_int4", {"kv_cache_dtype": "fp8", "quantization": "int4"}),
        ("--no-enable-prefix-caching --no_fp8_activations", {"enable_prefix_caching": False, "fp8_activations": False}),
        ("--enable-prefix-caching=false --no-enforce-eager=0", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--served-model-name a b_c --port 0", {"served_model_names": ("a", "b_c"), "port": 0}),
        ("--api-key one --api-key=-two", {"api_keys": ("one", "-two")}),
        ("--devices 'xpu:0, XPU:1'", {"devices": ("xpu:0", "xpu:1")}),
        ("""--allowed-origins '["http://a", "http://b"]'""", {"allowed_origins": ("http://a", "http://b")}),
        (
            """--speculative-config '{"method":"qwen3_5_mtp","num_speculative_tokens":5}'""",
            {"num_speculative_tokens": 5},
        ),
        (
            """-sc '{"method":"dflash","model":"a/b","num_speculative_tokens":7}' --draft-quantization none""",
            {"draft_model": "a/b", "num_speculative_tokens": 7, "draft_quantization": "none"},
        ),
        ("-sc.model z-lab/Qwen3.8-27B-DFlash2", {"draft_model": "z-lab/Qwen3.8-27B-DFlash2"}),
        ("--speculative_config.method mtp -sc.num_speculative_tokens=2", {"num_speculative_tokens": 2}),
        ("""-sc '{"method":"ngram","num_speculative_tokens":9}'""", {"max_copy_tokens": 9}),
        (
            """--hf-overrides '{"a":{"b":1}}' --hf-overrides.a.c_d 0.5 --hf-overrides.e=yarn""",
            {"hf_overrides": {"a": {"b": 1, "c_d": 0.5}, "e": "yarn"}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("-cc.cudagraph_mode=NONE", {"enforce_eager": True}),
        ("""--limit-mm-per-prompt '{"image": 3, "video": 0}'""", {"max_images": 3}),
        ("--limit-mm-per-prompt image=0", {"language_model_only": True}),
        ("--kv-cache-memory-bytes 2G --disable-log-requests", {"kv_cache_gb": 2.0, "log_requests": False}),
        ("--chat-template '--{{ a_b }}'", {"chat_template": "--{{ a_b }}"}),
    ],
)
def test_flags_fill_their_settings_and_survive_a_round_trip(flags, expected):
    launch = parse(f"m {flags}")
    assert changes(launch) == expected
    again = parse("", *launch.server.launch_arguments[1:])
    assert changes(again) == {name: value for name, value in expected.items() if name != "api_keys"}


def test_own_sampling_defaults_win_over_vllms_neutral_ones():
    config = parse(
        "m --override-generation-config.top_p 0.5 --generation-config vllm"
    ).server.override_generation_config
    assert (config["top_p"], config["temperature"]) == (0.5, 1.0)


def test_unnecessary_flags_and_variables_are_each_named_once():
    flags = "--block-size 64 --trust-remote-code --no-async-scheduling --cpu-offload-gb 0.0 --quantization gptq"
    launch = parse(f"m {flags} --block-size 32 --tool-call-parser qwen3_xml -O3", VLLM_USE_V1="1", HOME="/h")
    assert changes(launch) == {}
    log = "\n".join(launch.notes)
    names = [word for word in flags.split() if word.startswith("--")]
    for name in [*names, "--tool-call-parser", "--compilation-config", "VLLM_USE_V1"]:
        assert log.count(name) == 1, name
    assert "HOME" not in log


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --tensor-paralel-size 2", "Did you mean --tensor-parallel-size?"),
        ("m --max-num 2", "--max-num-batched-tokens"),
        ("m \u2013port 1", "typographic dash"),
        ("m --port", "expected one argument"),
        ("m --port 70000", "between 0 and 65535"),
        ("m -tp 0", "at least 1"),
        ("m -tp 1.5", "whole number"),
        ("m --gpu-memory-utilization 95", "between 0 and 1"),
        ("m --step-timeout nan", "finite"),
        ("m --devices 0,1", "xpu:0,xpu:1"),
        ("m --quantization bitsandbytes", "is not supported"),
        ("m --kv-cache-dtype fp8_e5m2", "fp8_e4m3"),
        ("m --cpu-offload-gb 8", "--quantization"),
        ("m --enable-lora", "merge the adapter"),
        ("m --tool-call-parser mistral", "Qwen's"),
        ("m -dp 0", "--data-parallel-size"),
        ("""m -sc '{"method":"eagle3"}'""", '"method": "mtp"'),
        ("m -sc.method dflash", 'no "model"'),
        ("""m -sc '{"num_speculative_token":3}'""", "num_speculative_token'"),
        ("""m -sc '{"num_speculative_tokens":true}'""", "whole number"),
        ("m -sc {method:mtp}", "--flag.key=value"),
        ("m -sc.num_speculative_tokens 3 --num-speculative-tokens 2", "disagree"),
        ("""m --reasoning-config '{"reasoning_end_str":"Enough.</think>"}'""", "would change results"),
        ("m --override-generation-config.temperature NaN", "finite"),
        ("m --port.x 1", "does not take JSON"),
        ("m --enforce-eager=perhaps", "neither true nor false"),
        ("m --enforce-eager true", "a switch takes no value"),
        ("m --model other", "Two models"),
        ("--served-model-name a m", "No model is given"),
        ("m --node-rank 1", "--nnodes 2"),
        ("m --api-key ''", "is empty"),
        ("m --protect-metrics", "needs --api-key"),
    ],
)
def test_bad_lines_are_refused_with_the_cure(line, message):
    with pytest.raises(UsageError) as refusal:
        parse(line)
    assert message in str(refusal.value)


def test_environment_fills_what_the_line_leaves_open():
    variables = {"VLLM_API_KEY": "k", "VLLM_PP_LAYER_PARTITION": "5,3", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    launch = parse("m", **variables)
    assert changes(launch) == {"api_keys": ("k",), "layer_partition": (5, 3), "allow_long_max_model_len": True}
    assert launch.notes == ()
    assert parse("m --api-key other", **variables).server.api_keys == ("other",)


def test_secrets_stay_out_of_arguments_reprs_and_errors(tmp_path):
    (tmp_path / "c.yaml").write_text("hf_token: sesame2\n", encoding="utf-8")
    launch = parse("m --api_k sesame1 --config", tmp_path / "c.yaml")
    assert (launch.server.api_keys, launch.process.hf_token) == (("sesame1",), "sesame2")
    assert "sesame" not in repr(launch)
    for line in ("m --apikey=sesame", "m --api-key ' sesame'"):
        with pytest.raises(UsageError) as refusal:
            parse(line)
        assert "sesame" not in str(refusal.value)


CONFIG = """\
# two cards
model: from-file
tensor_parallel_size: 2
served-model-name: [1.10, no]
port: 08000
devices: [cpu, cpu]
enable-prefix-caching: false
max-model-len: null
trust-remote-code: true
speculative-config: '{"method": "mtp", "num_speculative_tokens": 3}'
hf-overrides:
  rope_parameters: {rope_theta: 1e7, factor: 4.0, rope_type: yarn, truncate: False}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_file_values_are_read_as_typed(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding=encoding, newline=newline)
    assert changes(parse("--config", tmp_path / "c.yaml")) == {
        "model": "from-file",
        "tensor_parallel_size": 2,
        "served_model_names": ("1.10", "no"),
        "devices": ("cpu", "cpu"),
        "enable_prefix_caching": False,
        "num_speculative_tokens": 3,
        "hf_overrides": {"rope_parameters": {"rope_theta": 1e7, "factor": 4, "rope_type": "yarn", "truncate": False}},
    }


def test_the_line_wins_over_the_file_whatever_the_spelling(tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding="utf-8")
    launch = parse("m --enable-prefix-caching --num-speculative-tokens 0 --config", tmp_path / "c.yaml")
    engine = launch.engine
    assert (engine.model, engine.enable_prefix_caching, engine.num_speculative_tokens) == ("m", True, 0)
    assert settings(parse("", *launch.server.launch_arguments[1:])) == settings(launch)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nprot: 2\n", "line 2: --prot is not a known flag. Did you mean --port?"),
        ("max_num_seqs: 1\nmax-num-seqs: 2\n", "already set on line 1"),
        ("port:\n", "needs a plain value"),
        ("port: [1, 2]\n", "one value"),
        ("host:\n  port: 1\n", "indentation"),
        ("served-model-name: a\n  b\n", "indentation"),
        ("served-model-name: \u201ca\u201d\n", "typographic quotes"),
        ("enforce-eager: 2\n", "neither true nor false"),
        ("gpu-memory-utilization: 0,9\n", "with a point"),
        ("hf-overrides: &a {b: *a}\n", "nested too deeply"),
        ("config: other.yaml\n", "command line"),
        ("--port 1\n", "flag-name: value"),
        ("port: 1\n---\nport: 2\n", "not valid YAML"),
    ],
)
def test_doubtful_config_files_are_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError) as refusal:
        parse("m --config", tmp_path / "c.yaml")
    assert message in str(refusal.value)


def test_errors_are_one_message_and_an_exit_code(capsys):
    assert main(["serv"]) == 2
    assert main(["serve", "m", "--config", "absent.yaml"]) == 2
    assert main(["ovms", "--model_path", "absent"]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3
    assert "Did you mean serve?" in lines[0]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_that_imports_neither_torch_nor_fastapi(command):
    script = (
        "import json, sys\nfrom tandem.cli.main import main\n"
        "try: main([sys.argv[1], '--help'])\nexcept SystemExit: pass\nprint(json.dumps(list(sys.modules)))"
    )
    lines = subprocess.check_output([sys.executable, "-c", script, command], text=True).splitlines()
    assert f"tandem {command}" in lines[0]
    assert not {"torch", "fastapi"} & set(json.loads(lines[-1]))
