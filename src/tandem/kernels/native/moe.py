"""Runs a mixture-of-experts block in plain PyTorch without waiting for the device, so that a graph can hold it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.checkpoint.quant_format import DEQUANT_BYTES
from tandem.kernels.matrix import Matrix
from tandem.kernels.metadata import Spans
from tandem.kernels.moe import ExpertBank, Experts, Routing
from tandem.kernels.reference.elementwise import sum_splits
from tandem.kernels.reference.moe import weigh_experts

_BYTES_PER_WEIGHT = 8
"""Dequantising holds a weight as it is stored, as float32, and in the activations' type."""


def route(logits: Tensor, experts_per_token: int, spans: Spans) -> Routing:
    """Choose the experts one after another with `argmax`, because some drivers sort wrongly."""
    whole = sum_splits(logits)
    remaining, chosen = whole[:, :-1].nan_to_num(), []
    for _ in range(experts_per_token):
        chosen.append(remaining.argmax(1, keepdim=True))
        remaining.scatter_(1, chosen[-1], -torch.inf)
    return weigh_experts(whole, torch.cat(chosen, dim=1), spans)


def moe(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts as batched products, in whichever of two ways dequantises fewer experts."""
    routed_ids, routed_weights = ids[:, :-1], weights[:, :-1]
    run_routed = _by_row if routed_ids.numel() <= experts.routed.count else _by_expert
    shared = _run_experts(experts.shared, ids.new_zeros(1), x[None]) * weights[:, -1:]
    return shared + run_routed(experts.routed, x, routed_ids, routed_weights)


def _by_row(bank: ExpertBank, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Gather the weights of each row's own experts. A padding row takes expert 0, since a graph cannot skip work."""
    chosen, inputs = ids.flatten().clamp(min=0), x[:, None].expand(-1, ids.shape[1], -1).reshape(-1, 1, bank.hidden)
    count = _experts_at_once(bank, rows=1)
    results = [_run_experts(bank, *piece) for piece in zip(chosen.split(count), inputs.split(count), strict=True)]
    return (torch.cat(results).view(*ids.shape, -1) * weights[..., None]).sum(1)


def _by_expert(bank: ExpertBank, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Run every expert on every row, and keep the results that the rows chose."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for some in torch.arange(bank.count, device=x.device).split(_experts_at_once(bank, len(x))):
        is_chosen = ids == some[:, None, None]  # [experts, rows, experts per token]
        results = _run_experts(bank, some, x.expand(len(some), -1, -1))
        results = results.masked_fill_(~is_chosen.any(2, keepdim=True), 0)  # An unchosen result may have overflowed.
        out += (results * (weights * is_chosen).sum(2, keepdim=True)).sum(0)
    return out


def _experts_at_once(bank: ExpertBank, rows: int) -> int:
    """Return how many experts fit in the memory that the plan leaves for dequantising."""
    return max(DEQUANT_BYTES // (_BYTES_PER_WEIGHT * bank.hidden * (bank.width + rows)), 1)


def _run_experts(bank: ExpertBank, chosen: Tensor, x: Tensor) -> Tensor:
    """Apply expert `chosen[i]` to `x[i]` [rows, hidden]."""

    def project(matrix: Matrix, inputs: Tensor) -> Tensor:
        outputs = matrix.outputs // bank.count
        rows = (chosen[:, None] * outputs + torch.arange(outputs, device=x.device)).flatten()
        return torch.bmm(inputs, matrix.dequantize(x.dtype, rows).view(len(chosen), outputs, -1).mT)

    activated = F.silu(project(bank.gate, x).float()) * project(bank.up, x)
    return project(bank.down, activated.to(x.dtype))
