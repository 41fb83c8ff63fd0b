import json
import logging
import shlex

import pytest

from tandem.cli.ovms.command import parse_ovms
from tandem.errors import TandemError
from tandem.placement import devices
from tests.support.shell import run_in_shell

GRAPH = """\
input_stream: "HTTP_REQUEST_PAYLOAD:input"
node: {
  calculator: "HttpLLMCalculator"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      max_num_seqs:256,
      device: "HETERO:CPU,CPU",  # device: "GPU" }
      models_path: "./",
      plugin_config: '{"MODEL_DISTRIBUTION_POLICY":"PIPELINE_PARALLEL","KV_CACHE_PRECISION":"u8","NUM_STREAMS":"1"}',
      enable_prefix_caching: false,
      cache_size: 3,
      cache_eviction_config { start_size: 32 kv_crush_config: { budget: 2 } }
      pipeline_type: VLM_CB,
      draft_models_path: "C:\\models\\qwen"
    }
  }
}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "qwen").mkdir()
    return tmp_path / "qwen"


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(devices, "accelerator_kind", lambda: "xpu")
    monkeypatch.setattr(devices, "find_cards", lambda: ["first", "second"])


def ovms(folder, line="", **environment):
    return parse_ovms(["--model_path", str(folder), *shlex.split(line)], environment)


def test_configure_then_serve(folder, two_cards):
    first = "--configure --task text_generation --target_device HETERO:GPU.0,GPU.1 --cache_size 0"
    first += " --model_distribution_policy PIPELINE_PARALLEL --enable_prefix_caching false --max-model-len 9K"
    assert ovms(folder, f"{first} --draft_model_path '{folder}' --api-key sesame") is None
    assert [path.name for path in folder.iterdir()] == ["tandem-ovms.json"]
    assert "sesame" not in (folder / "tandem-ovms.json").read_text(encoding="utf-8")
    launch = ovms(folder, "--model_name big --rest_port 8081 --port 9000")
    engine = launch.engine
    assert (engine.devices, engine.pipeline_parallel_size, engine.max_model_len) == (("xpu:0", "xpu:1"), 2, 9216)
    assert (engine.enable_prefix_caching, engine.kv_cache_gb, engine.num_speculative_tokens) == (False, None, None)
    assert (launch.server.served_model_names, launch.server.port) == (("big",), 8081)
    assert ovms(folder, "--enable_prefix_caching true").engine.enable_prefix_caching


def test_saved_settings_are_replaced_only_on_request(folder):
    for _ in range(2):
        ovms(folder, "--configure --max_num_seqs 2")
    with pytest.raises(TandemError, match="--overwrite_models"):
        ovms(folder, "--configure --max_num_seqs 3")
    ovms(folder, "--configure --max_num_seqs 3 --overwrite_models")
    assert ovms(folder).engine.max_num_seqs == 3


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"version": 2, "flags": {}}, "Upgrade Tandem"),
        ({"version": 1, "flags": {"--rest_bind_address": "0.0.0.0"}}, "damaged"),
        ({"version": 1, "flags": {"--cache_size": 3}}, "damaged"),
        ({"version": 1, "flags": {"--cache_size": "lots"}}, "tandem-ovms.json: --cache_size"),
        ([], "JSON object"),
    ],
)
def test_newer_or_damaged_settings_are_refused(folder, saved, message):
    (folder / "tandem-ovms.json").write_text(json.dumps(saved), encoding="utf-8")
    with pytest.raises(TandemError, match=message):
        ovms(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_graph_is_read_and_never_written(folder, encoding):
    graph = folder / "graph.pbtxt"
    graph.write_text(GRAPH, encoding=encoding, newline="\r\n")
    before = graph.read_bytes()
    launch = ovms(folder)
    engine = launch.engine
    assert (engine.devices, engine.pipeline_parallel_size, engine.kv_cache_dtype) == (("cpu", "cpu"), 2, "fp8")
    assert (engine.enable_prefix_caching, engine.kv_cache_gb, engine.max_num_seqs) == (False, 3, None)
    assert launch.server.served_model_names == ("qwen",)
    assert "cache_eviction_config" in " ".join(launch.notes)

    ovms(folder, "--configure --target_device CPU --overwrite_models")
    assert graph.read_bytes() == before
    assert (ovms(folder).engine.devices, ovms(folder).engine.pipeline_parallel_size) == (("cpu",), None)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (GRAPH[: GRAPH.index("cache_size")], "ends inside"),
        (GRAPH.replace("LLMCalculatorOptions", "EmbeddingsCalculatorOVOptions"), "only text generation"),
        (GRAPH.replace("cache_size", "cache_sise"), "Did you mean cache_size"),
        (GRAPH.replace('"./"', '"./'), "badly quoted"),
        (GRAPH.replace("cache_size: 3", "cache_size: 3 cache_size: 4"), "repeated"),
        (GRAPH.replace("\\qwen", "\\tiny-draft"), "not the model itself"),
    ],
    ids=["cut", "embeddings", "typo", "quote", "repeat", "draft"],
)
def test_doubtful_graphs_are_refused(folder, graph, message):
    (folder / "graph.pbtxt").write_text(graph, encoding="utf-8")
    with pytest.raises(TandemError, match=message):
        ovms(folder)


@pytest.mark.parametrize(
    ("target", "devices"),
    [
        ("GPU", ("xpu:0",)),
        ("GPU.1", ("xpu:1",)),
        ("HETERO:GPU.1,GPU.0", ("xpu:1", "xpu:0")),
        ("HETERO:GPU.1,GPU.2", ("xpu:0", "xpu:1")),  # GPU.0 is then the integrated one
        ("AUTO", None),
    ],
)
def test_devices_and_tensor_parallel(folder, two_cards, target, devices):
    engine = ovms(folder, f"--target_device {target} --model_distribution_policy TENSOR_PARALLEL").engine
    assert (engine.devices, engine.tensor_parallel_size) == (devices, len(devices) if devices else 2)


def test_keys_and_server_flags(folder):
    (folder / "key").write_text("from-file\r\n", encoding="utf-8-sig")
    launch = ovms(folder, f"--api_key_file '{folder}/key' --allowed_origins http://a,http://b --metrics_enable")
    assert (launch.server.api_keys, launch.server.allowed_origins) == (("from-file",), ("http://a", "http://b"))
    assert "from-file" not in repr(launch)
    assert " ".join(launch.notes).count("--metrics_enable") == 1
    assert ovms(folder, API_KEY="from-variable").server.api_keys == ("from-variable",)


def test_models_from_a_config_or_a_repository(folder):
    config = folder.parent / "config.json"
    entries = [{"config": {"name": "a", "base_path": "qwen"}}]
    config.write_text(json.dumps({"model_config_list": entries}), encoding="utf-8")
    launch = parse_ovms(["--config_path", str(config)], {})
    assert (launch.engine.model, launch.server.served_model_names) == (str(folder), ("a",))
    config.write_text(json.dumps({"model_config_list": entries, "mediapipe_config_list": [{"name": "b"}]}), "utf-8")
    with pytest.raises(TandemError, match="--model_name: a, b"):
        parse_ovms(["--config_path", str(config)], {})
    repository = {"OVMS_MODEL_REPOSITORY_PATH": str(folder.parent)}
    assert parse_ovms(["--source_model", "qwen"], repository).engine.model == str(folder)
    assert parse_ovms(["--source_model", "org/name"], {}).engine.model == "org/name"
    with pytest.raises(TandemError, match="is not a name"):
        parse_ovms(["--source_model", "../qwen"], repository)


def test_pull_keeps_a_download_apart_until_it_is_whole(tmp_path, monkeypatch):
    outputs = [None, OSError("connection lost")]

    def download(name, local_dir):
        local_dir.mkdir(parents=True, exist_ok=True)
        if error := outputs.pop():
            raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    line = ["--pull", "--source_model", "org/name", "--model_repository_path", str(tmp_path)]
    with pytest.raises(TandemError, match="connection lost"):
        parse_ovms(line, {})
    assert not (tmp_path / "org/name").exists()
    assert parse_ovms(line, {}) is None
    assert (tmp_path / "org/name/tandem-ovms.json").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--port 9000", "--rest_port"),
        ("--allowed_media_domains all", "each must be named"),
        ("--task embeddings", "text_generation"),
        ("--target_device HETERO:GPU.0,CPU", "GPUs only or CPUs only"),
        ("--target_device NPU", "not supported"),
        ("--draft_model_path other", "MTP head"),
        ("--tool_parser llama3", "qwen3coder"),
        ("--rest_prot 1", "Did you mean --rest_port"),
        ("--configure --cache_size -1", "at least 0"),
    ],
)
def test_bad_lines_are_refused_and_save_nothing(folder, line, message):
    with pytest.raises(TandemError, match=message):
        ovms(folder, line)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("name", ["a b", '{"a": 1}', 'a "b" c'], ids=["spaces", "json", "quoted word"])
def test_printed_commands_can_be_pasted_into_this_systems_shell(tmp_path, caplog, name):
    folder = tmp_path / "Übung's (new) models & 100%PATH%"
    folder.mkdir()
    with caplog.at_level(logging.INFO, "tandem"):
        ovms(folder, "--configure --target_device CPU")
    pasted = run_in_shell(caplog.messages[-1].partition("Serve them with: ")[2], tmp_path)
    assert pasted["arguments"] == ["ovms", "--model_path", str(folder)]
    launch = ovms(folder, f"--model_name '{name}'")
    (same,) = [note.removeprefix("The same launch: ") for note in launch.notes if "The same launch" in note]
    assert run_in_shell(same, tmp_path)["arguments"] == list(launch.server.launch_arguments)
