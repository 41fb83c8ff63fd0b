"""How far two runs' log-probabilities lie apart."""

from tandem.contracts.request import Logprobs


def compare(mine: list[Logprobs], right: list[Logprobs]) -> dict[str, float]:
    """Errors are over the five likeliest tokens at every position."""
    errors = [
        abs(dict(one.top).get(token, one.top[-1][1]) - value)
        for one, other in zip(mine, right, strict=True)
        for token, value in other.top[:5]
    ]
    same = sum(one.top[0][0] == other.top[0][0] for one, other in zip(mine, right, strict=True))
    return {
        "mean": sum(errors) / len(errors),
        "max": max(errors),
        "same_best": same / len(mine),
        "positions": len(mine),
    }
