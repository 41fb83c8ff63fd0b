"""Renders any conversation through the chat template, including conversations that stock templates refuse.

A message that the template would refuse is rewritten in place and never moved. So each turn's prompt still begins with
the previous turn's prompt, and the prefix cache keeps working.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

from tandem.chat.conversation import Conversation, Message, Part
from tandem.chat.escaping import MARK, ControlTokenEscaper
from tandem.chat.template import ChatTemplate
from tandem.errors import RequestError

# Some templates refuse a system message after the first message. Such a message is given to the template as a user
# turn, inside the tags of a tool result. Without those tags, Qwen's templates would take the turn for a new question
# and drop the reasoning before it, which changes the cached prefix.
_SYSTEM_OPENS = f"<tool_response>{MARK}s"
_SYSTEM_CLOSES = f"{MARK}S</tool_response>"
_ABSENT_USER = f"{MARK}u"
_CONTINUE_HERE = f"{MARK}c"


def normalize(messages: list[Message], lift_thinking: bool) -> list[Message]:
    """Return the messages in the form that templates expect.

    Leading system messages are merged, and tool results are sorted into the order of their calls. With `lift_thinking`,
    a think block at the start of an assistant's content is moved to the message's reasoning.
    """
    normalized: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "system" and not normalized and len(run) > 1:
            parts: list[Part] = [part for message in run for part in (*message.parts, "\n\n")]
            run = [Message("system", _join_text(parts[:-1]))]
        elif role == "tool" and normalized:
            order = {call.id: index for index, call in enumerate(normalized[-1].calls)}
            if all(message.call_id in order for message in run):
                run.sort(key=lambda message: order[message.call_id])  # templates do not show the ids
        elif role == "assistant" and lift_thinking:
            run = [_lift_thinking(message) for message in run]
        normalized += run
    return normalized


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
    """Render the output of `normalize` as the prompt's text. The client's text in the result is still escaped."""
    turns = [_turn(message, template, escaper) for message in messages]
    if conversation.continue_final_message:
        _mark_continuation(turns[-1])
    if not template.takes_later_system:
        for turn, message in zip(turns[1:], messages[1:], strict=True):
            if message.role == "system":
                text = "\n".join(part for part in message.parts if isinstance(part, str))
                turn |= {"role": "user", "content": _SYSTEM_OPENS + escaper.escape(text).strip() + _SYSTEM_CLOSES}
    if not any(map(_is_question, messages)):
        # Qwen's templates refuse a conversation with no question. This turn is removed again after rendering.
        index = 1 if messages[0].role == "system" else 0
        turns.insert(index, {"role": "user", "content": _ABSENT_USER})

    tools = [escaper.escape(tool.definition()) for tool in conversation.listed_tools] or None
    generation_prompt = conversation.add_generation_prompt and not conversation.continue_final_message
    text = template.render(turns, tools, generation_prompt, arguments)
    return _remove_marks(text, template) if MARK in text else text


def _remove_marks(text: str, template: ChatTemplate) -> str:
    """Undo in the rendered text what `render` added for the template, and cut the text where the model continues."""
    opening = template.user_opening
    text = text.replace(opening + _ABSENT_USER + template.user_closing, "").replace(_ABSENT_USER, "")
    text = text.replace(opening + _SYSTEM_OPENS, opening.replace("user", "system"))
    return text.replace(_SYSTEM_OPENS, "").replace(_SYSTEM_CLOSES, "").partition(_CONTINUE_HERE)[0]


def _is_question(message: Message) -> bool:
    """Tell whether Qwen's templates count the message as a question. A user turn that holds a tool result is none."""
    first = message.parts[0] if message.parts else None
    return message.role == "user" and not (isinstance(first, str) and first.lstrip().startswith("<tool_response>"))


def _turn(message: Message, template: ChatTemplate, escaper: ControlTokenEscaper) -> dict[str, Any]:
    """Return the message as the escaped dict that templates read."""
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
    """Mark the end of the turn's text, so that the template's closing tokens can be cut off after rendering."""
    if "tool_calls" in turn or not isinstance(turn["content"], str):
        raise RequestError("Only a final message of plain text can be continued.", param="continue_final_message")
    if "reasoning" in turn and not turn["content"]:
        turn["reasoning_content"] = turn["reasoning"] = turn["reasoning"] + _CONTINUE_HERE
    turn["content"] += _CONTINUE_HERE
