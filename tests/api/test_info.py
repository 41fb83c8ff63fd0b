from prometheus_client.parser import text_string_to_metric_families

from tandem import __version__
from tandem.api.metrics.throughput import throughput_line
from tandem.api.metrics.vllm import Totals
from tandem.engine.interface import EngineStats
from tests.support.scripted import image_part, scripted_server, user

GAUGES = """num_requests_running num_requests_waiting num_requests_waiting_by_reason kv_cache_usage_perc
    gpu_cache_usage_perc cache_config_info engine_sleep_state"""
COUNTERS = """prompt_tokens prompt_tokens_cached generation_tokens prefix_cache_queries prefix_cache_hits
    mm_cache_queries mm_cache_hits num_preemptions corrupted_requests request_success spec_decode_num_drafts
    spec_decode_num_draft_tokens spec_decode_num_accepted_tokens spec_decode_num_accepted_tokens_per_pos"""
HISTOGRAMS = """time_to_first_token_seconds inter_token_latency_seconds time_per_output_token_seconds
    request_time_per_output_token_seconds e2e_request_latency_seconds request_queue_time_seconds
    request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds request_prompt_tokens
    request_generation_tokens request_prefill_kv_computed_tokens request_max_num_generation_tokens request_params_n
    request_params_max_tokens iteration_tokens_total"""


def test_metrics_count_exactly_under_vllms_and_ovms_names(chat_folder):
    with scripted_server(chat_folder) as api:
        api.engine.say("</think>1234567")
        messages = [user([image_part("red")])]
        prompt = api.chat(messages)["usage"]["prompt_tokens"]
        cached = api.chat(messages, stop="4")["usage"]["prompt_tokens_details"]["cached_tokens"]
        api.post("/v3/completions", json={})
        samples = [
            each for family in text_string_to_metric_families(api.get("/metrics").text) for each in family.samples
        ]

    def value(name, /, **labels):
        [found] = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return found

    ours = {each.name[5:] for each in samples if each.labels.items() >= {"model_name": "mini", "engine": "0"}.items()}
    assert ours >= {*GAUGES.split(), *(f"{name}_total" for name in COUNTERS.split())}
    assert all(value(f"vllm:{name}_count") > 0 for name in HISTOGRAMS.split())
    assert value("vllm:prompt_tokens_total") == value("vllm:prefix_cache_queries_total") == 2 * prompt
    assert value("vllm:prefix_cache_hits_total") == cached > 0
    assert value("vllm:generation_tokens_total") == 9 + 5
    assert [value("vllm:request_success_total", finished_reason=reason) for reason in ("stop", "abort")] == [2, 0]
    assert [value(f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens")] == [5, 10]
    assert [value("tandem:draft_tokens_total", source=name) for name in ("drafter", "copy", "grammar")] == [10, 0, 0]
    assert value("tandem:accepted_tokens_total", source="drafter") == value(
        "vllm:spec_decode_num_accepted_tokens_total"
    )
    assert value("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="1") == 5
    assert [value(f"vllm:mm_cache_{name}_total") for name in ("queries", "hits")] == [2, 1]
    assert value("vllm:iteration_tokens_total_bucket", le="8.0") == 3
    assert value("vllm:time_to_first_token_seconds_bucket", le="2560.0") == 2
    unary = {"api": "V3", "interface": "REST", "method": "Unary", "name": "mini"}
    assert [value(f"ovms_{name}", **unary) for name in ("requests_accepted", "requests_rejected", "responses")] == [
        2,
        1,
        2,
    ]
    assert (value("ovms_current_graphs"), value("ovms_graph_processing_time_us_count", method="Unary")) == (0, 2)


def test_health_gives_the_reason_while_ping_stays_up(api):
    assert api.get("/health").status_code == 200
    api.engine.problem = "Rank 1 is restarting."
    assert [api.get(path).status_code for path in ("/health", "/v2/health/ready", "/ping")] == [503, 503, 200]
    assert "Rank 1 is restarting." in api.get("/health").text


def test_models_and_version(chat_folder):
    with scripted_server(chat_folder, served_model_names=("org/a", "b")) as api:
        cards = api.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("org/a", 8192), ("b", 8192)]
        assert api.get("/v3/models/org/a").json() == cards[0]
        assert api.chat(model="b")["model"] == "b"
        assert api.get("/v1/config").json()["b"]["model_version_status"][0]["state"] == "AVAILABLE"
        assert api.get("/version").json()["version"] == api.get("/status").json()["version"] == __version__


def test_tokenizing(api):
    tokens = api.engine.encode("Hello<|im_end|>日")
    reply = api.ok("/tokenize", prompt="Hello<|im_end|>日", return_token_strs=True)
    assert reply == {"count": 3, "max_model_len": 8192, "tokens": tokens, "token_strs": ["Hello", "<|im_end|>", "日"]}
    assert api.ok("/detokenize", tokens=tokens) == {"prompt": "Hello<|im_end|>日"}
    assert api.ok("/v3/tokenize", model="mini", text="Hello") == {"tokens": tokens[:1]}
    assert api.ok("/v3/tokenize", text=["Hello", "日"]) == {"tokens": [tokens[:1], tokens[2:]]}
    api.chat("Hi")
    assert api.ok("/tokenize", messages=[user("Hi")])["tokens"] == api.engine.request.prompt


def test_resetting_the_prefix_cache(api):
    def cached():
        return api.chat()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0 < cached()
    api.post("/reset_prefix_cache")
    assert cached() == 0 < cached()


def test_the_throughput_line_is_silent_when_idle():
    before = Totals(generated_tokens=100)
    assert throughput_line(before, before, 0, EngineStats(), 10) is None
    line = throughput_line(before, Totals(50, 20, 600, 5, 20, 15), 30, EngineStats(running=2), 10)
    assert line.startswith("Avg prompt throughput: 3.0 tokens/s, Avg generation throughput: 50.0 tokens/s, Running: 2")
    assert line.endswith("75.0%")
