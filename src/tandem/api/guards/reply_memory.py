"""Charges a request for the parts of its reply that can be far larger than its body.

Those parts are log probabilities, and the fields that the reply echoes. The sizes below are estimates, which
include the copies that are made while the reply is encoded.
"""

import msgspec

from tandem.api.request import ChoiceRequest, GenerateRequest
from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError

MAX_REPEATED_BYTES = 8 << 20
"""The limit on the echoed fields of a reply that repeats them in every heartbeat."""
_BYTES_PER_LOGPROB = 400
_BYTES_PER_TOKEN_ID = 24
_COPIES_OF_ECHO = 3
_COPIES_IF_REPEATED = 3
_RESERVED_TOKENS, _RESERVED_TOKENS_IF_STREAMED = 2048, 256
"""Log probabilities are charged ahead for this many tokens of each answer. Most answers end far below `max_tokens`, so
a charge for all of those tokens would refuse requests that fit."""
_PURPOSE = "the log probabilities and echoed fields of its reply"


class ReplyMemory:
    """The memory of one reply. The constructor charges what is known in advance, and may block or raise a 413."""

    def __init__(self, generate: GenerateRequest, choice_requests: list[ChoiceRequest], charge: Charge) -> None:
        self._charge = charge
        self._frees_sent_tokens = bool(generate.fields.stream) and not generate.repeats_output
        copies = _COPIES_IF_REPEATED if generate.repeats_output else 1
        self._bytes_per_token = copies * _logprob_bytes(generate.logprobs)
        ahead = _RESERVED_TOKENS_IF_STREAMED if self._frees_sent_tokens else _RESERVED_TOKENS
        self._charged_tokens = sum(min(each.request.max_tokens, ahead) for each in choice_requests)
        self._held_tokens = 0

        echoed = len(msgspec.json.encode(generate.echoed))
        if generate.repeats_output and echoed > MAX_REPEATED_BYTES:
            raise RequestError(
                f"The fields that the reply repeats, such as `metadata`, `instructions` and `tools`, are over "
                f"{MAX_REPEATED_BYTES >> 20} MiB together. Send less in them.",
                status=413,
            )
        per_prompt_token = _logprob_bytes(generate.prompt_logprobs)
        if generate.returns_prompt_ids:
            per_prompt_token += _BYTES_PER_TOKEN_ID
        prompts = per_prompt_token * sum(len(each.request.prompt) for each in choice_requests)
        echoes = copies * _COPIES_OF_ECHO * echoed * generate.n
        charge.add(prompts + echoes + self._bytes_per_token * self._charged_tokens, _PURPOSE)

    def generated(self, tokens: int) -> None:
        """Count new tokens. Raises RequestError if their log probabilities no longer fit."""
        self._held_tokens += tokens
        if self._bytes_per_token and self._held_tokens > self._charged_tokens:
            missing = self._held_tokens - self._charged_tokens
            self._charge.add_while_running(self._bytes_per_token * missing, _PURPOSE)
            self._charged_tokens = self._held_tokens

    def sent(self, tokens: int) -> None:
        """Count tokens that a stream has sent."""
        if self._frees_sent_tokens:
            self._held_tokens -= tokens

    def release(self) -> None:
        """Return all of the request's memory to the budget."""
        self._charge.release()


def _logprob_bytes(alternatives: int | None) -> int:
    """Return the memory for one token's log probabilities, with that many alternatives."""
    return 0 if alternatives is None else _BYTES_PER_LOGPROB * (1 + alternatives)
