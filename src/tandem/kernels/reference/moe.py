"""Defines the two operations of a mixture-of-experts block: choosing the experts, and running them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels.metadata import Spans
from tandem.kernels.moe import NO_EXPERT, ExpertBank, Experts, MoeBackend, Routing
from tandem.kernels.reference.elementwise import sum_splits


def route(logits: Tensor, experts_per_token: int, spans: Spans) -> Routing:
    """Choose each row's experts from the router's partials [splits, rows, routed experts | shared expert's gate]."""
    whole = sum_splits(logits)
    return weigh_experts(whole, whole[:, :-1].topk(experts_per_token).indices, spans)


def weigh_experts(logits: Tensor, chosen: Tensor, spans: Spans) -> Routing:
    """Return the routing to the `chosen` experts [rows, experts per token], with the shared expert added.

    The routed experts' weights are the softmax of their logits. The shared expert's weight is the sigmoid of its gate.
    """
    weights = torch.cat((logits.gather(1, chosen).softmax(1), logits[:, -1:].sigmoid()), dim=1)
    ids = F.pad(chosen.int(), (0, 1), value=logits.shape[1] - 1)
    span, step = spans.row_index(len(logits))
    is_padding = (step >= spans.length[span])[:, None]
    return Routing(ids.masked_fill_(is_padding, NO_EXPERT), weights.masked_fill_(is_padding, 0))


def moe(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run each expert on the rows that chose it, and add up the weighted results. This reads `ids` on the host."""
    out = torch.zeros_like(x, dtype=torch.float32)
    sorted_ids, order = ids.flatten().cpu().sort(stable=True)
    chosen, counts = (tensor.tolist() for tensor in sorted_ids.unique_consecutive(return_counts=True))
    for expert, entries in zip(chosen, order.to(x.device).split(counts), strict=True):
        if expert == NO_EXPERT:
            continue
        rows = entries // ids.shape[1]
        if expert == experts.routed.count:
            result = _run_expert(experts.shared, 0, x[rows])
        else:
            result = _run_expert(experts.routed, expert, x[rows])
        out[rows] += result * weights.flatten()[entries, None]
    return out[None]


def _run_expert(bank: ExpertBank, expert: int, x: Tensor) -> Tensor:
    own = slice(expert * bank.width, (expert + 1) * bank.width)
    gate, up = (F.linear(x, matrix.dequantize(x.dtype, own)).float() for matrix in (bank.gate, bank.up))
    down = bank.down.dequantize(x.dtype, slice(expert * bank.hidden, (expert + 1) * bank.hidden))
    return F.linear((F.silu(gate) * up).to(x.dtype), down)


REFERENCE_MOE = MoeBackend("torch", moe)
