"""One answer in the making: the engine's updates, cut at the stop and parsed."""

from dataclasses import dataclass, field
from typing import Literal

from tandem.api.request import ChoiceRequest
from tandem.chat.output.detokenizer import Detokenizer
from tandem.chat.output.events import OutputEvent
from tandem.chat.tokenizer import Tokenizer
from tandem.contracts.request import Logprobs, Update


@dataclass(slots=True)
class Delta:
    choice: "Choice"
    events: list[OutputEvent] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    first: bool = False
    last: bool = False

    def absorb(self, later: "Delta") -> None:
        self.events += later.events
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.last = later.last


class Choice:
    def __init__(
        self, index: int, choice_request: ChoiceRequest, tokenizer: Tokenizer | None, eos: tuple[int, ...]
    ) -> None:
        self.index = index
        self.choice_request = choice_request
        self._detokenizer = Detokenizer(tokenizer, choice_request.options)
        self._eos = eos
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_reason: str | int | None = None
        """The stop string, or a stop token other than the model's own."""
        self.made_call = False
        self.prompt_logprobs: tuple[Logprobs, ...] = ()
        self.cached_tokens = self.generated = self.drafted = self.accepted = 0
        self.scheduled_at = self.first_token_at = self.last_token_at = 0.0

    @property
    def prompt_tokens(self) -> int:
        return len(self.choice_request.request.prompt)

    @property
    def reasoning_tokens(self) -> int:
        return self._detokenizer.reasoning_tokens

    @property
    def ends_in_calls(self) -> bool:
        return self.made_call and self.finish_reason == "stop"

    def take(self, update: Update, now: float) -> Delta:
        delta = Delta(self, first=not self.first_token_at)
        if delta.first:
            self.first_token_at = now
            self.scheduled_at = update.scheduled_at or now
            self.cached_tokens = update.cached_tokens
        self.prompt_logprobs = self.prompt_logprobs or update.prompt_logprobs
        self.last_token_at = now
        self.drafted += update.drafted
        self.accepted += update.accepted
        if self.choice_request.scores_only:
            self.finish_reason = "length" if update.finish_reason else None
        else:
            self._read(update, delta)
        self.generated += len(delta.tokens)
        self.made_call = self.made_call or any(event.kind == "call" for event in delta.events)
        if not self.choice_request.shows_reasoning:
            delta.events = [event for event in delta.events if event.kind != "reasoning"]
        delta.last = self.finish_reason is not None
        return delta

    def _read(self, update: Update, delta: Delta) -> None:
        detokenizer = self._detokenizer
        for count, token in enumerate(update.tokens, 1):
            delta.tokens.append(token)
            if update.finish_reason == "stop" and count == len(update.tokens):
                self.stop_reason = None if token in self._eos else token
                if not self.choice_request.options.include_stop:
                    break
            delta.events += detokenizer.read(token)
            if detokenizer.stopped:
                break
        delta.logprobs += update.logprobs[: len(delta.tokens)]
        if update.finish_reason:
            delta.events += detokenizer.finish(complete=update.finish_reason == "stop")
            self.finish_reason = "stop" if update.finish_reason == "stop" else "length"
        if detokenizer.stopped:
            self.finish_reason, self.stop_reason = "stop", detokenizer.stop_string
