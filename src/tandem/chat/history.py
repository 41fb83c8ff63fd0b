"""Renders any conversation, including the shapes that stock templates refuse.

Whatever is mended is mended where it stands, so that a conversation's text still begins with that of its last turn.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

from tandem.chat.conversation import Conversation, Message, Part
from tandem.chat.escaping import MARK, ControlTokenEscaper
from tandem.chat.template import ChatTemplate
from tandem.errors import RequestError

# A later system message travels through the template as a user turn. It is dressed as a tool result, which Qwen's
# templates do not count as a new question: a question would drop the reasoning before it, and with it the cache.
_SYSTEM_OPENS = f"<tool_response>{MARK}s"
_SYSTEM_CLOSES = f"{MARK}S</tool_response>"
_ABSENT_USER = f"{MARK}u"
_CONTINUE_HERE = f"{MARK}c"


def normalize(messages: list[Message], lift_thinking: bool) -> list[Message]:
    """One leading system message, tool results in the order of their calls, and reasoning out of the content."""
    tidied: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "system" and not tidied and len(run) > 1:
            parts: list[Part] = [part for message in run for part in (*message.parts, "\n\n")]
            run = [Message("system", _join_text(parts[:-1]))]
        elif role == "tool" and tidied:
            order = {call.id: index for index, call in enumerate(tidied[-1].calls)}
            if all(message.call_id in order for message in run):
                run.sort(key=lambda message: order[message.call_id])  # templates do not show the ids
        elif role == "assistant" and lift_thinking:
            run = [_lift_thinking(message) for message in run]
        tidied += run
    return tidied


def _join_text(parts: list[Part]) -> list[Part]:
    texts = [part for part in parts if isinstance(part, str)]
    return ["".join(texts)] if len(texts) == len(parts) else parts


def _lift_thinking(message: Message) -> Message:
    first = message.parts[0] if message.parts else None
    if message.reasoning or not isinstance(first, str) or not first.lstrip().startswith("<think>"):
        return message
    reasoning, _, content = first.lstrip().removeprefix("<think>").partition("</think>")
    return replace(message, reasoning=reasoning.strip("\n"), parts=[content.lstrip("\n"), *message.parts[1:]])


def render(
    template: ChatTemplate,
    escaper: ControlTokenEscaper,
    conversation: Conversation,
    messages: list[Message],
    arguments: Any,
) -> str:
    """Shielded text, from tidied `messages`."""
    turns = [_turn(message, template, escaper) for message in messages]
    if conversation.continue_final_message:
        _mark_continuation(turns[-1])
    if not any(map(_is_question, messages)):
        turns.insert(int(messages[0].role == "system"), {"role": "user", "content": _ABSENT_USER})
    if not template.takes_later_system:
        for turn, message in zip(turns[::-1], messages[:0:-1], strict=False):
            if message.role == "system" and turn["role"] == "system":
                text = "\n".join(part for part in message.parts if isinstance(part, str))
                turn |= {"role": "user", "content": _SYSTEM_OPENS + escaper.escape(text).strip() + _SYSTEM_CLOSES}

    tools = [escaper.escape(tool.definition()) for tool in conversation.listed_tools] or None
    generation_prompt = conversation.add_generation_prompt and not conversation.continue_final_message
    text = template.render(turns, tools, generation_prompt, arguments)
    if MARK not in text:
        return text
    opening = template.user_opening
    text = text.replace(opening + _ABSENT_USER + template.user_closing, "").replace(_ABSENT_USER, "")
    text = text.replace(opening + _SYSTEM_OPENS, opening.replace("user", "system"))
    return text.replace(_SYSTEM_OPENS, "").replace(_SYSTEM_CLOSES, "").partition(_CONTINUE_HERE)[0]


def _is_question(message: Message) -> bool:
    """Qwen's templates take a user turn inside these tags for a tool's result."""
    first = message.parts[0] if message.parts else None
    return message.role == "user" and not (isinstance(first, str) and first.lstrip().startswith("<tool_response>"))


def _turn(message: Message, template: ChatTemplate, escaper: ControlTokenEscaper) -> dict[str, Any]:
    texts = [part for part in message.parts if isinstance(part, str)]
    content: Any
    if len(texts) == len(message.parts):
        content = escaper.escape(("" if template.takes_parts else "\n").join(texts))
    elif message.role == "system":
        raise RequestError("A system message cannot hold an image. Put it in a user message.", param="messages")
    else:
        content = [
            {"type": "text", "text": escaper.escape(part)} if isinstance(part, str) else {"type": "image"}
            for part in message.parts
        ]
    turn = {"role": message.role, "content": content}
    if message.reasoning:
        turn["reasoning_content"] = turn["reasoning"] = escaper.escape(message.reasoning)
    if message.calls:
        turn["tool_calls"] = [
            escaper.escape(
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            )
            for call in message.calls
        ]
    if message.role == "tool":
        turn["tool_call_id"] = escaper.escape(message.call_id)
    return turn


def _mark_continuation(turn: dict[str, Any]) -> None:
    if "tool_calls" in turn or not isinstance(turn["content"], str):
        raise RequestError("Only a final message of plain text can be continued.", param="continue_final_message")
    if "reasoning" in turn and not turn["content"]:
        turn["reasoning_content"] = turn["reasoning"] = turn["reasoning"] + _CONTINUE_HERE
    turn["content"] += _CONTINUE_HERE
