"""A small byte-level tokenizer with Qwen's control tokens, and a chat template in Qwen's format."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

CONTROL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
"""Single tokens that are not special, so they survive in decoded text."""

_WORDS = (
    "\n\n", "system", "user", "assistant", "function", "parameter", " the", " and", " is", " of", " to", " you",
    "What", "Hello", " world", "name", "type", "string", "true", "null", '":', '",', '{"', "</", "é", "日",
)  # fmt: skip
_PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

CHAT_TEMPLATE = r"""
{%- macro body(message) -%}
  {%- if message.content is string -%}{{ message.content }}
  {%- else -%}
    {%- for part in message.content or [] -%}
      {%- if part.type in ("image", "image_url") -%}<|vision_start|><|image_pad|><|vision_end|>
      {%- else -%}{{ part.text }}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- set opening = body(messages[0]) | trim if messages[0].role == "system" else "" -%}
{%- if tools or opening -%}
  {{- "<|im_start|>system\n" -}}
  {%- if tools -%}
    {{- "<tools>\n" -}}
    {%- for tool in tools -%}{{ tool | tojson ~ "\n" }}{%- endfor -%}
    {{- "</tools>\nCall one as <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n" -}}
    {{- "</function>\n</tool_call>" ~ ("\n\n" if opening else "") -}}
  {%- endif -%}
  {{- opening ~ "<|im_end|>\n" -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set text = body(message) | trim -%}
  {%- if message.role == "system" -%}
    {%- if not loop.first -%}{{ raise_exception("Only the first message may be a system message.") }}{%- endif -%}
  {%- elif message.role == "user" -%}
    {{- "<|im_start|>user\n" ~ text ~ "<|im_end|>\n" -}}
  {%- elif message.role == "assistant" -%}
    {{- "<|im_start|>assistant\n" -}}
    {%- set is_past = messages[loop.index:] | selectattr("role", "eq", "user") | list -%}
    {%- if not (is_past and preserve_thinking is false) -%}
      {{- "<think>\n" ~ (message.reasoning_content or "") | trim ~ "\n</think>\n\n" -}}
    {%- endif -%}
    {{- text -}}
    {%- for call in message.tool_calls or [] -%}
      {{- ("\n\n" if text else "") if loop.first else "\n" -}}
      {{- "<tool_call>\n<function=" ~ call.function.name ~ ">\n" -}}
      {%- for key, value in call.function.arguments | items -%}
        {{- "<parameter=" ~ key ~ ">\n" ~ (value if value is string else value | tojson) ~ "\n</parameter>\n" -}}
      {%- endfor -%}
      {{- "</function>\n</tool_call>" -}}
    {%- endfor -%}
    {{- "<|im_end|>\n" -}}
  {%- elif message.role == "tool" -%}
    {%- if loop.first or loop.previtem.role != "tool" -%}<|im_start|>user{%- endif -%}
    {{- "\n<tool_response>\n" ~ text ~ "\n</tool_response>" -}}
    {%- if loop.last or loop.nextitem.role != "tool" -%}{{ "<|im_end|>\n" }}{%- endif -%}
  {%- else -%}
    {{- raise_exception("Unknown role " ~ message.role) -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- "<|im_start|>assistant\n<think>\n" ~ ("\n</think>\n\n" if enable_thinking is false else "") -}}
{%- endif -%}
""".strip()


def make_tokenizer():
    """About 350 tokens: every byte, a few words with their prefixes, then the control tokens and tags."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in _WORDS:
        [(letters, _)] = byte_level.pre_tokenize_str(word)
        for length in range(2, len(letters) + 1):
            if letters[:length] not in vocabulary:
                vocabulary[letters[:length]] = len(vocabulary)
                merges.append((letters[: length - 1], letters[length - 1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PIECES), "isolated"), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in CONTROL_TOKENS])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return tokenizer


def write_tokenizer(folder):
    tokenizer = make_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return tokenizer
