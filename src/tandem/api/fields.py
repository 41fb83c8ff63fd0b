"""The request fields that every dialect takes. A null counts as absent; unknown fields are ignored."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from tandem.chat.grammar.compiler import OutputFormat
from tandem.errors import RequestError

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 32
MAX_BIASES = 1024
MAX_LOGPROBS = 20
MAX_TOOLS = 2048

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
CountOrOff = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
LogprobCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
StopList = Annotated[list[StopString], Meta(max_length=MAX_STOPS)]
ToolName = Annotated[str, Meta(pattern=r'^[^\s<>"\\]+( [^\s<>"\\]+)*$', max_length=128)]


class SamplingDefaults(Struct, kw_only=True):
    """The fields whose defaults come from generation_config.json."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: CountOrOff | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: Any = None


class ImageSizes(Struct):
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    size: dict[str, Positive] | None = None


class GenerationFields(SamplingDefaults, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    seed: int | None = None
    stop: StopString | StopList | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: Count | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=MAX_BIASES)] | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrOff | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None
    thinking_token_budget: CountOrOff | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: str | None = None
    mm_processor_kwargs: ImageSizes | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None


class JsonSchemaFormat(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    """Chat nests the schema in `json_schema`; Responses and Messages put it beside `type`."""

    type: str
    json_schema: JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None


def output_format(fields: GenerationFields, given: ResponseFormat | None, param: str) -> OutputFormat | None:
    structured = fields.structured_outputs or StructuredOutputs()
    if structured.structural_tag is not None:
        raise RequestError("`structural_tag` is not supported. Use `grammar`.", param="structured_outputs")
    candidates = [
        OutputFormat("json", _schema_of(given, param), param),
        OutputFormat("json", {"type": "object"} if structured.json_object else None, "structured_outputs"),
        OutputFormat("json", structured.json, "structured_outputs"),
        OutputFormat("regex", structured.regex, "structured_outputs"),
        OutputFormat("choice", structured.choice, "structured_outputs"),
        OutputFormat("grammar", structured.grammar, "structured_outputs"),
        OutputFormat("json", fields.guided_json, "guided_json"),
        OutputFormat("regex", fields.guided_regex, "guided_regex"),
        OutputFormat("choice", fields.guided_choice, "guided_choice"),
        OutputFormat("grammar", fields.guided_grammar, "guided_grammar"),
    ]
    asked = [candidate for candidate in candidates if candidate.value is not None]
    if len(asked) > 1:
        raise RequestError("The request asks for more than one output format. Keep one.", param=asked[1].param)
    return asked[0] if asked else None


def _schema_of(given: ResponseFormat | None, param: str) -> dict[str, Any] | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return given.schema or {"type": "object"}
    if given.type != "json_schema":
        raise RequestError(f"{param}.type must be text, json_object or json_schema.", param=param)
    schema = given.json_schema.schema if given.json_schema else given.schema
    if schema is None:
        raise RequestError(f"{param} of type json_schema needs a `schema`.", param=param)
    return schema
