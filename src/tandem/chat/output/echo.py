"""Predicts whether an answer will have the same tokens when a client sends it back in its next prompt.

That prompt is made by rendering the parsed answer and tokenizing the text. It differs from the answer where the model
spelled a word with unusual tokens, or laid out a tag or a JSON value unlike Qwen's templates. The scheduler keeps a
snapshot from before that place. A wrong prediction costs only time, because the cache compares the tokens themselves.
"""

import json
import re
from collections.abc import Sequence

from tandem.chat.tokenizer import Tokenizer

_OTHER_LAYOUT = re.compile(
    r"""
    \A\s
    | (?<!\S\n)</think> | </think>(?:\n?[^\n]|\n\n\s)
    | (?<=[\s\S])(?<!\S\n\n)(?<!</tool_call>\n)<tool_call> | <tool_call>[^\n]
    | </tool_call>(?:\n\n|\n?[^\n<]|<)
    | <parameter=[^>\n]*>[^\n] | [^\n]</parameter>
    """,
    re.VERBOSE,
)
_JSON_VALUE = re.compile(
    r"(?:<parameter=[^>\n]*>|<tool_call>)\n(?=[\[{]|(?:-?[0-9][-+.eE0-9]*|True|False|None)(?:\n<|\n?\Z))"
    r"(?P<value>.*?)(?:(?P<closing>\n</(?:parameter|tool_call)>)|\Z)",
    re.DOTALL,
)
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_CONTEXT_CHARACTERS, _LOOKBEHIND = 160, len("</tool_call>\n")
# Past these sizes the check gives up, so that its total time stays linear in the answer's length.
_MAX_OPEN_TOKENS, _MAX_OPEN_CHARACTERS = 1024, 8192


class EchoPredictor:
    """Follows one answer's tokens. It implements the engine's `EchoCheck`, and only the engine's thread uses it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tags = {tokenizer.control_ids[tag] for tag in _TAGS if tag in tokenizer.control_ids}
        self._controls = set(tokenizer.control_ids.values())
        self._differs = False
        self._open_tokens: list[int] = []
        """The tokens from the start of the last word, whose spelling later tokens can still change."""
        self._text = ""
        """The end of the answer's text, from before any JSON value that is still open."""
        self._is_cut = False

    def still_matches(self, tokens: Sequence[int]) -> bool:
        """Take the answer's next tokens. Returns True if the echo is expected to start with all tokens so far."""
        if self._differs:
            return False
        same_spelling = self._check_spelling(tokens)
        same_layout = self._check_layout(self._decode(tokens))
        if len(self._open_tokens) > _MAX_OPEN_TOKENS or len(self._text) > _MAX_OPEN_CHARACTERS:
            self._differs = True
        return same_spelling and same_layout and not self._differs

    def _decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")

    def _check_spelling(self, tokens: Sequence[int]) -> bool:
        """Compare the tokens with the tokenizer's own. A difference in the last word may not be final."""
        for token in tokens:
            if token not in self._controls:
                self._open_tokens.append(token)
                continue
            if token not in self._tags or not self._is_usual(self._open_tokens):
                self._differs = True  # Any other control token is only quoted, and comes back as plain text.
            self._open_tokens = []
        cut = self._last_word_start()
        whole_words, self._open_tokens = self._open_tokens[:cut], self._open_tokens[cut:]
        if not self._is_usual(whole_words):
            self._differs = True
        return self._is_usual(self._open_tokens)

    def _is_usual(self, tokens: list[int]) -> bool:
        return not tokens or self._tokenizer.encode_fragment(self._decode(tokens)) == tokens

    def _last_word_start(self) -> int:
        """Return the last index of `_open_tokens` at which the tokenizer is certain to start a token, or 0."""
        token_bytes = self._tokenizer.token_bytes
        for index in range(len(self._open_tokens) - 1, 0, -1):
            last, first = token_bytes(self._open_tokens[index - 1])[-1:], token_bytes(self._open_tokens[index])[:1]
            if (first == b" " and not last.isspace()) or (last == b"\n" and not first.isspace()):
                return index
        return 0

    def _check_layout(self, new_text: str) -> bool:
        """Compare tags and JSON values with the template's layout. An open value or white space is not decided yet."""
        text = self._text + new_text
        if _OTHER_LAYOUT.search(text, _LOOKBEHIND if self._is_cut else 0):
            self._differs = True
        keep_from = len(text)
        for found in _JSON_VALUE.finditer(text):
            if not found["closing"]:
                keep_from = found.start()
            elif not _is_rendered_json(found["value"]):
                self._differs = True
        cut = max(keep_from - _CONTEXT_CHARACTERS, 0)
        self._text, self._is_cut = text[cut:], self._is_cut or cut > 0
        return keep_from == len(text) and not text[-1:].isspace()


def _is_rendered_json(text: str) -> bool:
    """Tell whether `text` is JSON in the form that a template's `tojson` writes."""
    try:
        return json.dumps(json.loads(text), ensure_ascii=False) == text
    except (ValueError, RecursionError):
        return False
