"""A checkpoint's chat template, run in a sandbox, and what trial renderings reveal about it."""

import re
from datetime import datetime
from typing import Any, Literal, NoReturn

import jinja2

from tandem.chat.escaping import ControlTokenEscaper
from tandem.chat.template_sandbox import TemplateSandbox
from tandem.errors import RequestError, TandemError

CallFormat = Literal["xml", "json"]

_QUESTION = {"role": "user", "content": "tandem-question"}
_ANSWER = {"role": "assistant", "content": "tandem-answer"}
_FOLLOW_UP = {"role": "user", "content": "tandem-follow-up"}
_TOOL = {"type": "function", "function": {"name": "tandem_tool", "description": "", "parameters": {"properties": {}}}}
_CALL = {"id": "tandemcal", "type": "function", "function": {"name": "tandem_call", "arguments": {}}}


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str], escaper: ControlTokenEscaper) -> None:
        environment = TemplateSandbox(escaper)
        environment.globals |= named_tokens | {
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        # `generation` blocks only label training targets.
        source = re.sub(r"(\{%-?\s*)generation(?=\s*-?%\})", r"\1if true", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(?=\s*-?%\})", r"\1endif", source)
        try:
            self._template = environment.load(source)
        except jinja2.TemplateSyntaxError as error:
            raise TandemError(
                f"The chat template has an error on line {error.lineno}: {error.message} Pass another with "
                "--chat-template."
            ) from error

        self._mentioned_format: CallFormat | None = None
        if "<tool_call>" in source:
            self._mentioned_format = "xml" if "<function=" in source else "json"
        self.takes_tools = "tandem_tool" in self._try([_QUESTION], tools=[_TOOL])
        self.thinks = "</think>" in source
        self.highest_effort = "xhigh" if "xhigh" in source else "high"
        later_system = self._try([_QUESTION, {"role": "system", "content": "tandem-rule"}])
        self.takes_later_system = 0 <= later_system.find("tandem-question") < later_system.find("tandem-rule")
        in_parts = self._try([{"role": "user", "content": [{"type": "text", "text": "tandem-question"}]}])
        self.takes_parts = in_parts == self._try([_QUESTION])
        self.user_closing = self._try([_QUESTION]).partition("tandem-question")[2]
        answer_closing = self._try([_QUESTION, _ANSWER]).partition("tandem-answer")[2]
        between = self._try([_QUESTION, _ANSWER, _FOLLOW_UP]).partition("tandem-answer")[2]
        self.user_opening = between.partition("tandem-follow-up")[0].removeprefix(answer_closing)

    def render(self, messages: list[Any], tools: list[Any] | None, generation_prompt: bool, arguments: Any) -> str:
        try:
            return self._template.render(
                arguments | {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
            )
        except Exception as error:  # a template is a program: it can fail in any way
            raise RequestError(f"The chat template refused the conversation: {error}", param="messages") from error

    def generation_suffix(self, arguments: dict[str, Any]) -> str:
        """What `add_generation_prompt` appends."""
        closed, opened = self._try([_QUESTION], False, arguments), self._try([_QUESTION], True, arguments)
        return opened[len(closed) :] if opened.startswith(closed) else ""

    def call_format(self, arguments: dict[str, Any]) -> CallFormat | None:
        """Some templates offer both, and an argument chooses."""
        text = self._try([_QUESTION, _ANSWER | {"tool_calls": [_CALL]}], False, arguments, [_TOOL])
        if self._mentioned_format and "tandem_call" in text:
            return "xml" if "<function=tandem_call" in text else "json"
        return self._mentioned_format

    def _try(
        self, messages: list[Any], generation_prompt: bool = False, arguments: Any = None, tools: Any = None
    ) -> str:
        try:
            return self.render(messages, tools, generation_prompt, arguments or {})
        except RequestError:
            return ""
