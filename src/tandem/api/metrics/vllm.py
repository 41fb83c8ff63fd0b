"""Prometheus series under vLLM's names, labels and bucket edges, so that its dashboards work unchanged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tandem.api.choice import Choice, Delta
from tandem.chat.images.cache import ImageCache
from tandem.contracts.request import DraftSource, Update
from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.interface import Engine, EngineStats
from tandem.settings import EngineSettings

# fmt: off
_FIRST_TOKEN_EDGES = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
                      160, 640, 2560)
# fmt: on
_TOKEN_EDGES = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_EDGES = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_STEP_EDGES = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


@dataclass
class Totals:
    """Since the server started."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafts: int = 0
    """Steps that verified at least one draft token."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)
    draft_tokens_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(DraftSource), 0))
    accepted_tokens_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(DraftSource), 0))
    requests: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_FINISH_REASONS, 0))


def cache_usage(stats: EngineStats) -> float:
    return stats.pages_used / stats.pages_total if stats.pages_total else 0.0


class Metrics:
    """Counts requests and tokens, and serves them with the engine's figures under vLLM's metric names."""

    def __init__(self, engine: Engine, model: str, settings: EngineSettings, image_cache: ImageCache) -> None:
        self._engine = engine
        self._settings = settings
        self._image_cache = image_cache
        self._labels = {"model_name": model, "engine": "0"}
        self.totals = Totals(accepted_by_position=[0] * (settings.num_speculative_tokens or 1))
        self.registry = CollectorRegistry()
        self.registry.register(self)  # type: ignore[arg-type]
        ProcessCollector(registry=self.registry)

        def histogram(name: str, meaning: str, edges: tuple[float, ...]) -> Histogram:
            family = Histogram(f"vllm:{name}", meaning, list(self._labels), buckets=edges, registry=self.registry)
            return family.labels(**self._labels)

        one_two_five = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        lengths = tuple(edge for edge in one_two_five if edge <= engine.max_model_len)
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token.", _FIRST_TOKEN_EDGES)
        self._gaps = [
            histogram("inter_token_latency_seconds", "Between one step's tokens and the next's.", _TOKEN_EDGES),
            histogram("time_per_output_token_seconds", "The old name of inter_token_latency_seconds.", _TOKEN_EDGES),
        ]
        self._per_token = histogram("request_time_per_output_token_seconds", "Mean time a token.", _TOKEN_EDGES)
        self._whole = histogram("e2e_request_latency_seconds", "Arrival to last token.", _REQUEST_EDGES)
        self._queue = histogram("request_queue_time_seconds", "Arrival to admission.", _REQUEST_EDGES)
        self._prefill = histogram("request_prefill_time_seconds", "Admission to first token.", _REQUEST_EDGES)
        self._decode = histogram("request_decode_time_seconds", "First token to last.", _REQUEST_EDGES)
        self._inference = histogram("request_inference_time_seconds", "Admission to last token.", _REQUEST_EDGES)
        self._prompt = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self._computed = histogram("request_prefill_kv_computed_tokens", "Prompt tokens not cached.", lengths)
        self._generated = histogram("request_generation_tokens", "Tokens in an answer.", lengths)
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in the longest choice.", lengths)
        self._max_tokens = histogram("request_params_max_tokens", "A request's max_tokens.", lengths)
        self._n = histogram("request_params_n", "A request's number of choices.", (1, 2, 5, 10, 20))

    def updated(self, delta: Delta, update: Update, waited_since: float) -> None:
        totals, choice = self.totals, delta.choice
        totals.generated_tokens += len(delta.tokens)
        if delta.first:
            totals.prompt_tokens += choice.prompt_tokens
            totals.cached_tokens += choice.cached_tokens
        for histogram in [self._first_token] if delta.first else self._gaps:
            histogram.observe(choice.last_token_at - waited_since)
        if update.drafted:
            totals.drafts += 1
            totals.draft_tokens += update.drafted
            totals.accepted_tokens += update.accepted
            totals.accepted_by_position += [0] * (update.drafted - len(totals.accepted_by_position))
            for position in range(update.accepted):
                totals.accepted_by_position[position] += 1
            for count in update.draft_counts:
                totals.draft_tokens_by_source[count.source] += count.drafted
                totals.accepted_tokens_by_source[count.source] += count.accepted

    def finished(self, choice: Choice, reason: str, arrived_at: float) -> None:
        self.totals.requests[reason] += 1
        if choice.finish_reason is None:
            return
        decoding = choice.last_token_at - choice.first_token_at
        self._whole.observe(choice.last_token_at - arrived_at)
        self._queue.observe(choice.scheduled_at - arrived_at)
        self._prefill.observe(choice.first_token_at - choice.scheduled_at)
        self._decode.observe(decoding)
        self._inference.observe(choice.last_token_at - choice.scheduled_at)
        self._per_token.observe(decoding / max(1, choice.generated - 1))
        self._prompt.observe(choice.prompt_tokens)
        self._computed.observe(choice.prompt_tokens - choice.cached_tokens)
        self._generated.observe(choice.generated)
        self._max_tokens.observe(choice.choice_request.request.max_tokens)

    def closed(self, choices: list[Choice]) -> None:
        self._n.observe(len(choices) // sum(choice.choice_request.first_of_prompt for choice in choices))
        self._longest.observe(max(choice.generated for choice in choices))

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield from self._gauges(stats)
        yield from self._counters(stats)
        steps = HistogramMetricFamily("vllm:iteration_tokens_total", "Tokens in a step.", labels=list(self._labels))
        edges = [(str(float(edge)), edge) for edge in _STEP_EDGES] + [("+Inf", 2**63)]
        buckets = [(name, sum(count for size, count in stats.step_tokens if size <= edge)) for name, edge in edges]
        steps.add_metric(list(self._labels.values()), buckets, sum(size * count for size, count in stats.step_tokens))
        yield steps

    def _gauges(self, stats: EngineStats) -> Iterator[Metric]:
        for name, meaning, value in [
            ("vllm:num_requests_running", "Requests that hold a slot.", stats.running),
            ("vllm:num_requests_waiting", "Requests in the queue.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "Share of KV pages held by live requests, 0 to 1.", cache_usage(stats)),
            ("vllm:gpu_cache_usage_perc", "The old name of kv_cache_usage_perc.", cache_usage(stats)),
            ("tandem:healthy", "1 when /health answers 200.", int(self._engine.unhealthy_reason() is None)),
            ("tandem:slots_used", "Recurrent state slots in use.", stats.slots_used),
            ("tandem:pages_used", "KV pages held by live requests.", stats.pages_used),
            ("tandem:pages_cached", "KV pages held by the prefix cache alone.", stats.pages_cached),
            ("tandem:snapshots_cached", "Recurrent snapshots in the prefix cache.", stats.snapshots_cached),
        ]:
            yield self._family(GaugeMetricFamily, name, meaning, [({}, value)])
        waiting = [({"reason": "capacity"}, stats.waiting), ({"reason": "deferred"}, 0)]
        yield self._family(GaugeMetricFamily, "vllm:num_requests_waiting_by_reason", "Requests queued.", waiting)
        state = "discard_all" if stats.sleeping else "awake"
        states = [({"sleep_state": name}, int(name == state)) for name in ("awake", "weights_offloaded", "discard_all")]
        yield self._family(GaugeMetricFamily, "vllm:engine_sleep_state", "Asleep, Tandem holds nothing.", states)
        cache = {
            "block_size": PAGE_TOKENS,
            "num_gpu_blocks": stats.pages_total,
            "cache_dtype": self._settings.kv_cache_dtype,
            "mamba_ssm_cache_dtype": self._settings.state_dtype,
            "enable_prefix_caching": self._settings.enable_prefix_caching,
            "gpu_memory_utilization": self._settings.gpu_memory_utilization,
        }
        info = [({name: str(value) for name, value in cache.items()}, 1)]
        yield self._family(GaugeMetricFamily, "vllm:cache_config_info", "The cache's settings, as labels.", info)

    def _counters(self, stats: EngineStats) -> Iterator[Metric]:
        totals = self.totals
        looked_up = totals.prompt_tokens if self._settings.enable_prefix_caching else 0
        for name, meaning, value in [
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", totals.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens that came from the cache.", totals.cached_tokens),
            ("vllm:generation_tokens", "Tokens generated.", totals.generated_tokens),
            ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", looked_up),
            ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", totals.cached_tokens),
            ("vllm:mm_cache_queries", "Images received.", self._image_cache.queries),
            ("vllm:mm_cache_hits", "Images that needed no decoding.", self._image_cache.hits),
            ("vllm:num_preemptions", "Requests put back in the queue for lack of pages.", stats.preemptions),
            ("vllm:corrupted_requests", "Requests that met non-finite logits.", stats.corrupted_requests),
            ("vllm:spec_decode_num_drafts", "Steps that verified drafts.", totals.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.", totals.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", totals.accepted_tokens),
            ("tandem:restarts", "Times that the ranks were restarted.", stats.restarts),
            ("tandem:canary_runs", "Canary probes run.", stats.canary_runs),
            ("tandem:canary_failures", "Canary probes that did not match.", stats.canary_failures),
            ("tandem:acceptance_collapses", "Times that draft acceptance collapsed.", stats.acceptance_collapses),
        ]:
            yield self._family(CounterMetricFamily, name, meaning, [({}, value)])
        reasons = [({"finished_reason": reason}, count) for reason, count in totals.requests.items()]
        yield self._family(CounterMetricFamily, "vllm:request_success", "Finished requests.", reasons)
        positions = [({"position": str(at)}, count) for at, count in enumerate(totals.accepted_by_position)]
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._family(CounterMetricFamily, name, "Draft tokens accepted, by position.", positions)
        for name, meaning, by_source in [
            ("tandem:draft_tokens", "Draft tokens verified, by source.", totals.draft_tokens_by_source),
            ("tandem:accepted_tokens", "Draft tokens accepted, by source.", totals.accepted_tokens_by_source),
        ]:
            samples = [({"source": source}, count) for source, count in by_source.items()]
            yield self._family(CounterMetricFamily, name, meaning, samples)

    def _family(
        self,
        kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
        name: str,
        meaning: str,
        samples: Sequence[tuple[dict[str, str], float]],
    ) -> Metric:
        family = kind(name, meaning, labels=[*self._labels, *samples[0][0]])
        for labels, value in samples:
            family.add_metric([*self._labels.values(), *labels.values()], value)
        return family
