"""Which of a conversation's messages a prompt's token belongs to."""

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.chat.conversation import Conversation


@dataclass(frozen=True)
class MessageStarts:
    starts: list[int]
    roles: list[str]

    def locate(self, position: int) -> tuple[int, str]:
        """The message's number, from 1, and its role. Number 0 is what the template writes before the first.

        Counted from the end, since templates add, merge and move things at the beginning.
        """
        number = max(len(self.roles) - (len(self.starts) - bisect.bisect_right(self.starts, position)), 0)
        return number, self.roles[number - 1] if number else "template"


def find_message_starts(
    conversation: Conversation, tokens: Sequence[int], control_ids: dict[str, int], user_opening: str
) -> MessageStarts | None:
    """None for a template whose turns do not all open with one control token, as ChatML's and Llama 3's do."""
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
    positions: list[int] = []
    with contextlib.suppress(ValueError):
        while token is not None:
            positions.append(tokens.index(token, positions[-1] + 1 if positions else 0))
    return positions
