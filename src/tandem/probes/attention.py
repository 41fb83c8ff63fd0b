"""Times decode attention at long contexts in an isolated process, with the kernel that start-up chose."""

from collections.abc import Callable

import msgspec
import torch

from tandem.contracts.attention_timing import AttentionTest, AttentionTime
from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.host.isolated import Report, job_main
from tandem.kernels.backends import REFERENCE, Backend, backend_loaders
from tandem.kernels.metadata import AttentionHeads, PagedKV, Spans

_OP = "decode_attention"
_CARD_LAYERS = 4
"""How many layers' caches a card reads in turn. A single layer's could stay in the card's L2 cache."""


def measure(arguments: object, report: Report) -> None:
    """Report an `AttentionTime` for each context and number of rows."""
    test = msgspec.convert(arguments, AttentionTest)
    accelerator = Accelerator(test.kind)
    backend = _find_backend(test)
    with torch.inference_mode():
        for context in test.contexts:
            layers = _CARD_LAYERS if accelerator.is_card else 1
            caches = [_random_cache(test, context, accelerator.device) for _ in range(layers)]
            for rows in test.rows:
                run = _attend_all(test, backend, caches, context, rows)
                if test.in_graphs and _OP not in backend.needs_host:
                    run()
                    run = GraphCapturer(accelerator).capture(run).replay
                seconds = accelerator.seconds(run) / layers
                report(msgspec.to_builtins(AttentionTime(context, rows, caches[0].pages.nbytes, seconds)))


def _find_backend(test: AttentionTest) -> Backend:
    if test.backend == REFERENCE.name:
        return REFERENCE
    for load in backend_loaders(test.kind, fp8_activations=False, planned_bytes=0).values():
        try:
            backends = load()
        except Exception:
            continue  # Start-up has already reported the libraries that do not load.
        for backend in backends:
            if backend.name == test.backend:
                return backend
    raise RuntimeError(f"the {test.backend} kernels did not load")


def _random_cache(test: AttentionTest, context: int, device: torch.device) -> PagedKV:
    """Return one layer's cache for one sequence, with its pages in random order."""
    count = pages_for(context)
    shape = (count, 2, test.kv_heads, PAGE_TOKENS, test.head_dim)
    pages = torch.randn(shape, dtype=getattr(torch, test.dtype), device=device).to(getattr(torch, test.kv_dtype))
    return PagedKV(pages, torch.randperm(count, dtype=torch.int32)[None].to(device))


def _attend_all(
    test: AttentionTest, backend: Backend, caches: list[PagedKV], context: int, rows: int
) -> Callable[[], object]:
    """Return a function that attends from the context's last `rows` positions, once for each cache."""
    device = caches[0].pages.device
    queries = torch.randn((rows, test.heads, test.head_dim), dtype=getattr(torch, test.dtype), device=device)
    query_heads = 2 * test.heads if test.gated else test.heads
    qkv = torch.randn((1, rows, (query_heads + 2 * test.kv_heads) * test.head_dim), device=device)
    heads = AttentionHeads(test.heads, test.gated, q_norm=None, k_norm=None, eps=0.0)
    slot, start, length, offset = (torch.tensor([value], device=device) for value in (0, context - rows, rows, 0))

    def attend_all() -> object:
        spans = Spans.without_drafts(
            slot=slot, start=start, length=length, offset=offset, max_query_len=rows, is_decode=True
        )
        return [backend.ops[_OP](queries, qkv, heads, cache, spans) for cache in caches]

    return attend_all


if __name__ == "__main__":
    job_main(measure)
