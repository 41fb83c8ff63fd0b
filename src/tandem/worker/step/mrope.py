"""Computes M-RoPE positions for prompts with images.

An image takes as many positions as its longer side has tokens.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Grid = tuple[int, int, int]
"""An image's first token, rows and columns."""


def text_shift(images: Sequence[Grid]) -> int:
    """Return what to add to a token's index to get its position, for text that comes after these images."""
    return sum(max(rows, columns) - rows * columns for _, rows, columns in images)


def rope_positions(images: Sequence[Grid], start: int, stop: int) -> NDArray[np.int64]:
    """Return the positions [stop - start, time|height|width] of the tokens from `start` to `stop`.

    A 2 x 3 image at index 5 has times 5, heights 5 5 5 6 6 6 and widths 5 6 7 5 6 7. Index 11 then has position 8.
    """
    indices = np.arange(start, stop, dtype=np.int64)
    positions = np.repeat(indices[:, None], 3, axis=1)
    for first, rows, columns in images:
        cell = indices - first
        inside = (cell >= 0) & (cell < rows * columns)
        within = np.stack((np.zeros_like(cell), cell // columns, cell % columns), axis=1)
        positions[inside] += (within - cell[:, None])[inside]
        positions[cell >= rows * columns] += text_shift([(first, rows, columns)])
    return positions
