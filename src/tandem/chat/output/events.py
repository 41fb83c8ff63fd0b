"""What a model's output is parsed into."""

from typing import Literal, NamedTuple


class OutputEvent(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments", "call_end"]
    text: str = ""
    """For `call`, the tool's name. The `arguments` pieces that follow it join into one JSON object."""
