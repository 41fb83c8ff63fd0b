"""Reads the request fields that all API formats share. A null counts as absent, and unknown fields are ignored."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import fields as struct_fields

from tandem.chat.grammar.compiler import OutputFormat
from tandem.contracts.request import MAX_LOGPROBS
from tandem.errors import RequestError

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 32
MAX_BIASES = 1024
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
Value = TypeVar("Value")


def first_given(*values: Value | None) -> Value | None:
    """Return the first value that is not None."""
    return next((value for value in values if value is not None), None)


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
    """vLLM's `structured_outputs`: a schema, pattern, list of choices or grammar that the answer must match."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class ImageSizes(Struct):
    """vLLM's `mm_processor_kwargs`: bounds on the area to which a request's images are scaled."""

    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    size: dict[str, Positive] | None = None


class ReasoningOptions(Struct):
    """The `reasoning` object: OpenAI's `effort` and `summary`, and OpenRouter's other three fields."""

    effort: str | None = None
    summary: str | None = None
    enabled: bool | None = None
    max_tokens: CountOrOff | None = None
    exclude: bool | None = None


class ThinkingOptions(Struct):
    """Anthropic's `thinking` object, which turns reasoning on or off and sets its budget."""

    type: str | None = None
    budget_tokens: Count | None = None


class UnsupportedFields(SamplingDefaults, kw_only=True):
    """Fields of other servers that Tandem does not implement.

    Ignoring one would change the answer. So each field is refused, unless it is empty or has its default value.
    """

    allowed_token_ids: Any = None
    bad_words: Any = None
    guided_whitespace_pattern: Any = None
    logits_processors: Any = None
    logprob_token_ids: Any = None
    prompt_embeds: Any = None
    repetition_detection: Any = None
    structural_tag: Any = None
    use_beam_search: Any = None
    vllm_xargs: Any = None

    adaptive_target: Any = -1
    dry_multiplier: Any = None
    dynatemp_range: Any = None
    grammar_lazy: Any = None
    grammar_triggers: Any = None
    lora: Any = None
    min_keep: Any = 1
    mirostat: Any = None
    n_indent: Any = None
    samplers: Any = None
    t_max_predict_ms: Any = -1
    tfs_z: Any = 1
    top_n_sigma: Any = -1
    typ_p: Any = 1
    typical_p: Any = 1
    xtc_probability: Any = None

    custom_logit_processor: Any = None
    length_penalty: Any = 1
    lora_path: Any = None
    no_repeat_ngram_size: Any = None
    num_beams: Any = 1
    top_a: Any = None


_UNSUPPORTED = {
    field.name: field.default for field in struct_fields(UnsupportedFields)[len(SamplingDefaults.__struct_fields__) :]
}


class GenerationFields(UnsupportedFields, kw_only=True):
    """The base of every request body: sampling, stopping, structured output and template options."""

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
    truncation_side: Literal["left", "right"] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    thinking_token_budget: CountOrOff | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: str | None = None
    mm_processor_kwargs: ImageSizes | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    # llama.cpp's names.
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    repeat_last_n: int | None = None
    # Other APIs' names for the thinking fields above.
    reasoning: ReasoningOptions | None = None
    thinking: ThinkingOptions | bool | None = None
    think: bool | str | None = None
    thinking_budget: CountOrOff | None = None
    thinking_budget_tokens: CountOrOff | None = None
    reasoning_budget: CountOrOff | None = None
    reasoning_budget_tokens: CountOrOff | None = None
    max_thinking_tokens: CountOrOff | None = None

    def __post_init__(self) -> None:
        self.repetition_penalty = self.repetition_penalty or self.repeat_penalty
        self._merge_thinking_fields()

    def _merge_thinking_fields(self) -> None:
        """Fill Tandem's own thinking fields from their other names, so that later code reads only one name."""
        reasoning = self.reasoning or ReasoningOptions()
        thinking = self.thinking if isinstance(self.thinking, ThinkingOptions) else ThinkingOptions()
        think_effort = self.think if isinstance(self.think, str) else None
        self.reasoning_effort = first_given(self.reasoning_effort, reasoning.effort, think_effort)
        switches = [each for each in (self.think, self.thinking, reasoning.enabled) if isinstance(each, bool)]
        if thinking.type is not None:
            switches.append(thinking.type != "disabled")
        self.enable_thinking = first_given(self.enable_thinking, *switches)
        self.thinking_token_budget = first_given(
            thinking.budget_tokens,
            self.thinking_token_budget,
            self.thinking_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget,
            self.reasoning_budget_tokens,
            self.max_thinking_tokens,
            reasoning.max_tokens,
        )
        if reasoning.exclude:
            self.include_reasoning = False

    def refuse_unsupported(self) -> None:
        asked = [name for name, default in _UNSUPPORTED.items() if (getattr(self, name) or default) != default]
        penalizes = self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1)
        if penalizes and self.repeat_last_n not in (None, -1):
            asked.append("repeat_last_n")
        if asked:
            message = f"`{asked[0]}` is not supported, and ignoring it would change the answer. Leave it out."
            raise RequestError(message, param=asked[0])


class JsonSchemaFormat(Struct):
    """The `json_schema` object in a chat request's `response_format`."""

    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    """A request for text or JSON. Chat nests the schema in `json_schema`; Responses and Messages put it in `schema`."""

    type: str
    json_schema: JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None


def output_format(fields: GenerationFields, given: ResponseFormat | None, param: str) -> OutputFormat | None:
    """Return the one output format that the request asks for, or None. `given` is the value of the field `param`."""
    structured = fields.structured_outputs or StructuredOutputs()
    for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
        if getattr(structured, name):
            raise RequestError(f"`{name}` is not supported. Use `grammar`.", param="structured_outputs")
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
        OutputFormat("grammar", fields.grammar or None, "grammar"),
        OutputFormat("json", fields.json_schema, "json_schema"),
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
