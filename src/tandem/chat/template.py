"""Runs a checkpoint's chat template in a sandbox, and finds out what the template supports.

Templates do not declare their features. So we render small sample conversations, and look for their marker words, such
as "tandem-question", in the output.
"""

import logging
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, NoReturn

import jinja2
import jinja2.meta

from tandem.chat.escaping import ControlTokenEscaper
from tandem.chat.template_sandbox import TemplateSandbox
from tandem.errors import RequestError, TandemError, misspelling, nearest

logger = logging.getLogger(__name__)

CallFormat = Literal["xml", "json"]

_THINKING_ARGUMENTS = ("enable_thinking", "preserve_thinking", "reasoning_effort")
_QUESTION = {"role": "user", "content": "tandem-question"}
_ANSWER = {"role": "assistant", "content": "tandem-answer"}
_FOLLOW_UP = {"role": "user", "content": "tandem-follow-up"}
_TOOL = {"type": "function", "function": {"name": "tandem_tool", "description": "", "parameters": {"properties": {}}}}
_CALL = {"id": "tandemcal", "type": "function", "function": {"name": "tandem_call", "arguments": {}}}


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """A compiled chat template, with the facts about it that building prompts and parsing answers need."""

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

        self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source)) | named_tokens.keys()
        self._mentioned_format: CallFormat | None = None
        if "<tool_call>" in source:
            self._mentioned_format = "xml" if "<function=" in source else "json"
        self.takes_tools = "tandem_tool" in self._render_sample([_QUESTION], tools=[_TOOL])
        self.thinks = "</think>" in source
        self.highest_effort = "xhigh" if "xhigh" in source else "high"
        later_system = self._render_sample([_QUESTION, {"role": "system", "content": "tandem-rule"}])
        self.takes_later_system = 0 <= later_system.find("tandem-question") < later_system.find("tandem-rule")
        in_parts = self._render_sample([{"role": "user", "content": [{"type": "text", "text": "tandem-question"}]}])
        self.takes_parts = in_parts == self._render_sample([_QUESTION])
        self.user_closing = self._render_sample([_QUESTION]).partition("tandem-question")[2]
        """The text that the template writes after a user's message."""
        answer_closing = self._render_sample([_QUESTION, _ANSWER]).partition("tandem-answer")[2]
        between = self._render_sample([_QUESTION, _ANSWER, _FOLLOW_UP]).partition("tandem-answer")[2]
        self.user_opening = between.partition("tandem-follow-up")[0].removeprefix(answer_closing)
        """The text that the template writes before a user's message."""

    def render(self, messages: list[Any], tools: list[Any] | None, generation_prompt: bool, arguments: Any) -> str:
        try:
            return self._template.render(
                arguments | {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
            )
        except Exception as error:  # A template is a program, so it can raise any type of error.
            raise RequestError(f"The chat template refused the conversation: {error}", param="messages") from error

    def check_argument_names(self, names: Iterable[str], flag: str) -> None:
        """Refuse a misspelt default argument, and log any other that the template never reads."""
        for name in names:
            if name in self._variables:
                continue
            if name not in _THINKING_ARGUMENTS and (hint := misspelling(name, self._variables)):
                raise TandemError(f"{flag} has the key {name!r}, which the chat template does not read.{hint}")
            hint = nearest(name, self._variables)
            logger.warning("Unnecessary here: %s.%s (the chat template does not read it).%s", flag, name, hint)

    def generation_suffix(self, arguments: dict[str, Any]) -> str:
        """Return the text that `add_generation_prompt` appends to a prompt."""
        without_suffix = self._render_sample([_QUESTION], generation_prompt=False, arguments=arguments)
        with_suffix = self._render_sample([_QUESTION], generation_prompt=True, arguments=arguments)
        return with_suffix[len(without_suffix) :] if with_suffix.startswith(without_suffix) else ""

    def call_format(self, arguments: dict[str, Any]) -> CallFormat | None:
        """Return the format of tool calls. Some templates support both formats, and one of `arguments` chooses."""
        text = self._render_sample([_QUESTION, _ANSWER | {"tool_calls": [_CALL]}], arguments=arguments, tools=[_TOOL])
        if self._mentioned_format and "tandem_call" in text:
            return "xml" if "<function=tandem_call" in text else "json"
        return self._mentioned_format

    def _render_sample(
        self, messages: list[Any], generation_prompt: bool = False, arguments: Any = None, tools: Any = None
    ) -> str:
        """Render a sample conversation. Returns "" if the template refuses it."""
        try:
            return self.render(messages, tools, generation_prompt, arguments or {})
        except RequestError:
            return ""
