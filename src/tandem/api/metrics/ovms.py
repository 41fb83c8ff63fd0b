"""Exports the series of OpenVINO Model Server, in which a request is one run of a graph."""

import time

from prometheus_client import CollectorRegistry, Gauge, Histogram

_MICROSECOND_EDGES = tuple(int(10 * 1.8**power) for power in range(33))


class OvmsMetrics:
    """Counts requests under the metric names of OpenVINO Model Server."""

    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def counter(name: str, meaning: str) -> dict[bool, Gauge]:
            # A Counter would add `_total` to the name.
            family = Gauge(name, meaning, ["api", "interface", "method", "name"], registry=registry)
            return {stream: family.labels("V3", "REST", _method(stream), model) for stream in (False, True)}

        def histogram(name: str, meaning: str) -> dict[bool, Histogram]:
            family = Histogram(name, meaning, ["method", "name"], buckets=_MICROSECOND_EDGES, registry=registry)
            return {stream: family.labels(_method(stream), model) for stream in (False, True)}

        self.accepted = counter("ovms_requests_accepted", "Requests that reached the engine.")
        self.rejected = counter("ovms_requests_rejected", "Requests that were refused.")
        self.responses = counter("ovms_responses", "Replies and stream chunks sent.")
        self.errors = counter("ovms_graph_error", "Requests that failed after they were accepted.")
        self._processing = histogram("ovms_graph_processing_time_us", "Arrival to the end of the reply.")
        self._latency = histogram("ovms_graph_request_latency_us", "Arrival to the first token.")
        self.current = Gauge("ovms_current_graphs", "Requests under way.", ["name"], registry=registry).labels(model)
        Gauge("ovms_graph_loaded", "1 when the model is loaded.", ["name"], registry=registry).labels(model).set(1)

    def closed(self, stream: bool, arrived_at: float, first_token_at: float, failed: bool) -> None:
        self.current.dec()
        self.errors[stream].inc(failed)
        self._processing[stream].observe((time.perf_counter() - arrived_at) * 1e6)
        if first_token_at:
            self._latency[stream].observe((first_token_at - arrived_at) * 1e6)


def _method(stream: bool) -> str:
    return "Stream" if stream else "Unary"
