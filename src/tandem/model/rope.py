"""Computes rotary position embeddings, with M-RoPE's three axes where a prompt has images."""

import torch
from torch import Tensor

from tandem.contracts.model_config import RopeConfig


class Rope:
    """Computes the cosines and sines by which attention rotates its queries and keys."""

    def __init__(self, config: RopeConfig, device: torch.device) -> None:
        self._frequencies = torch.tensor(config.inverse_frequencies, dtype=torch.float32, device=device)
        self._axes = torch.tensor(config.axes, device=device)
        self._magnitude = torch.full((), config.magnitude, dtype=torch.float32, device=device)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Return float32 [rows, rotary pairs, cos|sin] for `positions` [rows] or [rows, time|height|width]."""
        by_frequency = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        return torch.view_as_real(torch.polar(self._magnitude, by_frequency * self._frequencies))
