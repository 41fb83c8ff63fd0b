"""Refuses a field that belongs to another API, if the route has its own field for the same purpose.

Unknown fields are otherwise ignored. Ignoring one of these would change the answer, with no sign of the mistake.
"""

from typing import Any

from tandem.errors import RequestError

_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "n_predict")
_FORMATS = ("response_format", "text", "output_config", "structured_outputs")
_PROPER_FIELDS = {
    **dict.fromkeys((*_LIMITS, "max_new_tokens", "num_predict", "max_tokens_to_sample"), _LIMITS),
    **dict.fromkeys(("response_format", "output_format", "format"), _FORMATS),
    **dict.fromkeys(("regex", "ebnf"), ("structured_outputs",)),
    "stop_sequences": ("stop",),
    "min_new_tokens": ("min_tokens",),
    "system": ("instructions",),
}
"""For each foreign name, the fields that do the same on some route."""
_WRAPPERS = ("extra_body", "options", "sampling_params", "generation_config")


def refuse_misplaced(body: Any, shape: type) -> None:
    """Raise a 400 that names the right field, if the decoded `body` has a misplaced field and lacks the right one."""
    if not isinstance(body, dict):
        return
    known = getattr(shape, "__struct_fields__", ())
    for name, candidates in _PROPER_FIELDS.items():
        if not body.get(name) or name in known:
            continue
        proper = [field for field in candidates if field in known]
        if proper and all(body.get(field) is None for field in proper):
            raise RequestError(f"`{name}` is not a field of this route. Use `{proper[0]}`.", param=name)
    for wrapper in _WRAPPERS:
        if not isinstance(body.get(wrapper), dict):
            continue
        for name, value in body[wrapper].items():
            if (name in known or name in _PROPER_FIELDS) and value is not None and body.get(name) is None:
                raise RequestError(f"`{wrapper}.{name}` is not read. Move it to the top of the body.", param=wrapper)
