"""Maps the reasoning efforts that clients send onto the ones that the template knows."""

from typing import Any

from tandem.errors import RequestError

_LEVELS = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "xhigh": "xhigh", "max": "xhigh"}
_RESERVED = ("messages", "tools", "add_generation_prompt")


def template_arguments(
    defaults: dict[str, Any], effort: str | None, given: dict[str, Any], highest: str = "xhigh"
) -> dict[str, Any]:
    """Merge the server's defaults, the request's effort and its `chat_template_kwargs` into the template's arguments.

    A later source overrides an earlier one, and a null counts as unset. `highest` is the template's name for its
    highest effort.
    """
    arguments: dict[str, Any] = {}
    for layer in (defaults, {"reasoning_effort": effort}, given):
        layer = {name: value for name, value in layer.items() if value is not None}
        if "reasoning_effort" in layer:
            arguments |= _effort_arguments(layer.pop("reasoning_effort"), highest)
        arguments |= layer
    for name in ("enable_thinking", "preserve_thinking"):
        if not isinstance(arguments.get(name, True), bool):
            raise RequestError(f"chat_template_kwargs.{name} must be true or false.", param="chat_template_kwargs")
    for name in _RESERVED:
        if name in arguments:
            raise RequestError(f"`{name}` is a field of the request, not a template argument.", param=name)
    return arguments


def _effort_arguments(effort: Any, highest: str) -> dict[str, Any]:
    if effort == "none":
        return {"enable_thinking": False}
    if not isinstance(effort, str) or effort not in _LEVELS:
        known = ", ".join(["none", *_LEVELS])
        raise RequestError(f"The reasoning effort must be one of {known}.", param="reasoning_effort")
    level = _LEVELS[effort]
    return {"enable_thinking": True, "reasoning_effort": highest if level == "xhigh" else level}
