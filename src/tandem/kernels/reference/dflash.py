"""Defines DFlash2's dynamic convolution, and the selector that picks a chain of drafts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels import metadata as column
from tandem.kernels.metadata import Candidates, SamplingTables, Spans
from tandem.kernels.reference.elementwise import sum_splits
from tandem.kernels.reference.sampling import gumbel_noise, largest


def dynamic_conv(x: Tensor, kernels: Tensor, base: Tensor, side: int, block: int, dtype: torch.dtype) -> Tensor:
    """Convolve the partials `x` causally within each block of rows. Returns [rows, hidden].

    A row's weights are `base` [side, shift, hidden] plus its own partials `kernels`, [side, shift, group of channels].
    """
    sides, conv_width, hidden = base.shape
    own = sum_splits(kernels).view(len(x[0]) // block, block, sides, conv_width, -1, 1)[:, :, side]
    weights = (base[side].view(conv_width, own.shape[3], -1) + own).flatten(3)  # [blocks, block, shift, hidden]
    padded = F.pad(sum_splits(x).view(-1, block, hidden), (0, 0, conv_width - 1, 0))
    mixed = padded[:, conv_width - 1 :] * weights[:, :, 0]
    for shift in range(1, conv_width):
        mixed.addcmul_(padded[:, conv_width - 1 - shift : -shift], weights[:, :, shift])
    return mixed.flatten(0, 1).to(dtype)


def top_k(logits: Tensor, count: int) -> Candidates:
    """Return each row's `count` best tokens, from partials [splits, rows, vocab]."""
    return largest(sum_splits(logits), count)


def select_drafts(
    candidates: Candidates,
    projected: Tensor,
    predecessors: Tensor,
    successors: Tensor,
    anchors: Tensor,
    tables: SamplingTables,
    spans: Spans,
    depth: int,
) -> Tensor:
    """Pick a chain of drafts, int64 [sequences, depth].

    Each row of a block after the first gives the candidate that best follows the previous pick.

    A candidate gains the sum of predecessor * `projected` * successor over the codebooks' rank. With a temperature it
    also gets the noise that the sampler will use at its position, so that the two tend to pick alike.
    """
    logits, tokens, projected = (x.unflatten(0, (len(anchors), -1)) for x in (*candidates, sum_splits(projected)))
    temperature, integers = (
        tables.floats[spans.slot, column.TEMPERATURE, None],
        tables.integers[spans.slot, :, None, None],
    )
    positions = (spans.start[:, None] + torch.arange(spans.max_query_len, device=anchors.device))[..., None]
    noise = gumbel_noise(integers[:, column.SEED_LOW], integers[:, column.SEED_HIGH], positions, tokens)
    # argmax(score / T + noise) is argmax(score + T * noise), which also serves T = 0.
    logits, edges = logits + temperature[..., None] * noise, successors[tokens].float() * projected[:, :, None]
    chain = [anchors]
    for row in range(1, depth + 1):
        scores = logits[:, row] + (edges[:, row] * predecessors[chain[-1], None]).sum(2)
        chain.append(tokens[:, row].gather(1, scores.argmax(1, keepdim=True))[:, 0])
    return torch.stack(chain[1:], dim=1)
