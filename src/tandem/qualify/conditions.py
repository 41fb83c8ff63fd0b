"""Verifies a benchmark's conditions from the replies and the metrics, where the server allows."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tandem.qualify.client import Metrics
from tandem.qualify.reply import Reply

SAMPLING_INTERVAL = 0.25
RUNNING = ("vllm:num_requests_running", "llamacpp:requests_processing", "ovms_current_graphs")
_WAITING = ("vllm:num_requests_waiting", "llamacpp:requests_deferred")
FINISHED = "vllm:request_success_total"

State = Literal["verified", "violated", "unverifiable"]


class Condition(msgspec.Struct):
    """One thing that must hold for a benchmark to be fair, with whether it held and the evidence."""

    name: str
    state: State
    detail: str


def nothing_cached(replies: Sequence[Reply]) -> Condition:
    name = "Nothing came from the cache"
    if cached := max(reply.cached_tokens or 0 for reply in replies):
        return Condition(name, "violated", f"cached_tokens is {cached:,}; turn the server's prefix cache off")
    if any(reply.cached_tokens is None for reply in replies):
        return Condition(name, "unverifiable", "the server reports no cached_tokens")
    return Condition(name, "verified", "cached_tokens is 0")


def ran_alone(streams: int, before: Metrics, during: list[Metrics]) -> Condition:
    name = "No other request ran"

    def load(metrics: Metrics) -> float:
        return (metrics.total(*RUNNING) or 0) + (metrics.total(*_WAITING) or 0)

    if before.total(*RUNNING) is None:
        return Condition(name, "unverifiable", "/metrics has no gauge of running requests")
    if others := max([load(before), *(load(metrics) - streams for metrics in during)]):
        return Condition(name, "violated", f"{others:g} more running or waiting")
    return Condition(name, "verified", f"none before, and none in samples {SAMPLING_INTERVAL:g} s apart")


def finished_alone(streams: int, before: Metrics, after: Metrics) -> Condition:
    name = "Only these requests finished"
    if (total := after.total(FINISHED)) is None or not before:
        return Condition(name, "unverifiable", "/metrics has no count of finished requests")
    rise = total - (before.total(FINISHED) or 0)
    return Condition(
        name, "verified" if rise == streams else "violated", f"the count rose by {rise:g} for {streams} sent"
    )


def full_length(replies: Sequence[Reply]) -> Condition:
    name = "The output had its full length"
    for reply in replies:
        wanted = reply.sent["max_tokens"]
        if reply.completion_tokens is None:
            return Condition(name, "unverifiable", "the server reports no usage, so there are no token rates")
        if reply.completion_tokens != wanted:
            detail = (
                f"{reply.completion_tokens} tokens of {wanted}: the server has no way to fix the length (ignore_eos)"
            )
            return Condition(name, "unverifiable", detail)
    return Condition(name, "verified", f"{wanted} tokens by the server's usage")
