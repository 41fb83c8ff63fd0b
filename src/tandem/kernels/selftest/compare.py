"""Measures how near a result is to its reference, and describes a result that is too far off."""

import math

import torch
from torch import Tensor


class WrongResultError(Exception):
    """A kernel or a graph has given a result that differs from its reference's."""


def relative_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the worst of the tensors' errors in the 2-norm; for tokens, the share that differ.

    NaN counts as infinite.
    """
    errors = []
    for mine, right in zip(found, expected, strict=True):
        if mine.shape != right.shape:
            return math.inf
        right = right.to(mine.device)
        if right.is_floating_point():
            errors.append(float((mine.float() - right.float()).norm() / right.float().norm().clamp(min=1e-20)))
        else:
            errors.append(float((mine != right).float().mean()))
    return max(math.inf if math.isnan(error) else error for error in errors)


def tolerance(*dtypes: torch.dtype) -> float:
    return max(1e-4, 4 * max(torch.finfo(dtype).eps for dtype in dtypes))


def require_within(error: float, allowed: float) -> str:
    """Says how near it was, or raises WrongResultError."""
    if error > allowed:
        found = "is not finite" if math.isinf(error) else f"is off by {error:.1e}, where {allowed:.1e} is allowed"
        raise WrongResultError(f"its result {found}")
    return f"error {error:.1e}"


def describe(error: Exception) -> str:
    """Describe an error in one line.

    The message's last line is taken, since a compiler's message ends with the cause.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = lines[-1][:300] if lines else ""
    return cause if isinstance(error, WrongResultError) else f"{type(error).__name__}: {cause}"
