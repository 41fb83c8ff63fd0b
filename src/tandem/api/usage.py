"""Reports a request's usage, speed and draft counts, under vLLM's and llama.cpp's names."""

from typing import Any

from tandem.api.active_request import ActiveRequest


def usage(active: ActiveRequest, generated: int) -> dict[str, Any]:
    return {
        "prompt_tokens": active.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": active.prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": active.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": min(generated, active.reasoning_tokens)},
    }


def timings(active: ActiveRequest) -> dict[str, Any]:
    """Return the reply's `metrics` and `timings`."""
    choices = active.choices
    scheduled = min(choice.scheduled_at for choice in choices)
    first = min(choice.first_token_at for choice in choices)
    prefill, decode = first - scheduled, max(choice.last_token_at for choice in choices) - first
    computed = active.prompt_tokens - active.cached_tokens
    gaps = max(choice.generated for choice in choices) - 1
    speed = round((active.generated - len(choices)) / decode, 2) if decode > 0 else 0.0
    return {
        "metrics": {
            "time_to_first_token_ms": _milliseconds(first - active.arrived_at),
            "generation_time_ms": _milliseconds(decode),
            "queue_time_ms": _milliseconds(scheduled - active.arrived_at),
            "mean_itl_ms": _milliseconds(decode / gaps) if gaps > 0 else None,
            "tokens_per_second": speed,
        },
        "timings": {
            "cache_n": active.cached_tokens,
            "prompt_n": computed,
            "prompt_ms": _milliseconds(prefill),
            "prompt_per_second": round(computed / prefill, 2) if prefill > 0 else 0.0,
            "predicted_n": active.generated,
            "predicted_ms": _milliseconds(decode),
            "predicted_per_second": speed,
            "draft_n": sum(choice.drafted for choice in choices),
            "draft_n_accepted": sum(choice.accepted for choice in choices),
        },
    }


def _milliseconds(seconds: float) -> float:
    return round(max(0.0, seconds) * 1000, 3)
