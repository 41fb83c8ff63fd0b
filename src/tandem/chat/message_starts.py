"""Finds the message that a prompt's token belongs to, so that the log can say where a cached prefix ended."""

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.chat.conversation import Conversation


@dataclass(frozen=True)
class MessageStarts:
    """The token position where each turn of a prompt starts, and the role of each message of the conversation."""

    starts: list[int]
    roles: list[str]

    def locate(self, position: int) -> tuple[int, str]:
        """Return the number and the role of the message that holds the token at `position`.

        Messages are numbered from 1. Number 0 is the text that the template writes before the first message. Turns are
        matched to messages from the end, because templates add, merge and move turns at the beginning.
        """
        later_turns = len(self.starts) - bisect.bisect_right(self.starts, position)
        number = len(self.roles) - later_turns
        if number <= 0:
            return 0, "template"
        return number, self.roles[number - 1]


def find_message_starts(
    conversation: Conversation, tokens: Sequence[int], control_ids: dict[str, int], user_opening: str
) -> MessageStarts | None:
    """Find where each message starts in the prompt's tokens.

    Returns None unless the template opens every turn with one control token, as ChatML and Llama 3 do.
    """
    opener = next((name for name in ("<|im_start|>", "<|start_header_id|>") if name in user_opening), "")
    if not (turns := _positions(tokens, control_ids.get(opener))):
        return None
    if conversation.add_generation_prompt and not conversation.continue_final_message:
        turns.pop()
    # Qwen's templates put consecutive tool results in one turn.
    closings = set(_positions(tokens, control_ids.get("</tool_response>")))
    further = [at for at in _positions(tokens, control_ids.get("<tool_response>")) if closings & {at - 1, at - 2}]
    return MessageStarts(sorted(turns + further), [message.role for message in conversation.messages])


def _positions(tokens: Sequence[int], token: int | None) -> list[int]:
    if token is None:
        return []
    positions: list[int] = []
    start = 0
    with contextlib.suppress(ValueError):  # `index` raises it after the last occurrence
        while True:
            positions.append(tokens.index(token, start))
            start = positions[-1] + 1
    return positions
