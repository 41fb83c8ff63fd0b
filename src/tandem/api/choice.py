"""Turns the engine's tokens for one choice into text, reasoning and tool calls.

Sometimes the model emits an end token where its answer cannot end, for example while it is still thinking. The engine
stops there. The choice then inserts other tokens in place of the end token, and continues with a new engine request.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tandem.api.request import ChoiceRequest
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.chat.output.detokenizer import Detokenizer
from tandem.chat.output.events import OutputEvent
from tandem.chat.output.line_limits import LineLimiter
from tandem.chat.tokenizer import Tokenizer
from tandem.contracts.request import Logprobs, Progress, Request, Update


@dataclass(slots=True)
class Delta:
    """The output that one choice has produced since its previous delta."""

    choice: "Choice"
    events: list[OutputEvent] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    first: bool = False
    last: bool = False

    def absorb(self, later: "Delta") -> None:
        """Append the output of a later delta of the same choice."""
        self.events += later.events
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.last = later.last


class Choice:
    """One of a request's answers while it is generated: its parser, its counts, its times and its finish reason."""

    def __init__(
        self, index: int, choice_request: ChoiceRequest, tokenizer: Tokenizer | None, eos: tuple[int, ...]
    ) -> None:
        self.index = index
        self.choice_request = choice_request
        self._detokenizer = Detokenizer(tokenizer, choice_request.options)
        self._line_limiter = LineLimiter(choice_request.line_limits) if choice_request.line_limits else None
        self._eos = eos
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_reason: str | int | None = None
        """The stop string or stop token that ended the answer. It is None for the model's own end token."""
        self.continuation: Request | None = None
        """The next request to submit, if the engine's request has ended and the answer has not."""
        self._output = array("i")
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

    @property
    def ends_in_incomplete_call(self) -> bool:
        """Tell whether the answer's last call is cut short or uncertain, so that the client must not run it."""
        return self._detokenizer.ends_in_incomplete_call

    @property
    def reached_context_end(self) -> bool:
        """Tell whether the answer was cut off because the context is full.

        The finish reason `length` alone does not show this: it also stands for a limit and for an incomplete call.
        """
        if self.finish_reason != "length" or not self.choice_request.limited_by_context:
            return False
        return self.generated >= self.choice_request.request.max_tokens

    def take(self, update: Update, now: float) -> Delta:
        """Process one update from the engine, and return the new output."""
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
        if self._line_limiter:
            self._limit_lines(self._line_limiter, delta)
        self.generated += len(delta.tokens)
        self.made_call = self.made_call or any(event.kind == "call" for event in delta.events)
        if not self.choice_request.shows_reasoning:
            delta.events = [event for event in delta.events if event.kind != "reasoning"]
        delta.last = self.finish_reason is not None
        return delta

    def _read(self, update: Update, delta: Delta) -> None:
        """Detokenize an update into `delta`, and decide whether the answer has finished."""
        detokenizer, reason = self._detokenizer, update.finish_reason
        self._add(update.tokens[:-1] if reason == "stop" else update.tokens, delta)
        delta.logprobs += update.logprobs[: len(delta.tokens)]
        if reason == "stop" and update.tokens and not detokenizer.stopped:
            end = update.tokens[-1]
            if end in self._eos and (inserted := detokenizer.instead_of_end(end)):
                self._continue_with(inserted, update, delta)
                reason = None if self.continuation else "length"
            else:
                self.stop_reason = None if end in self._eos else end
                delta.tokens.append(end)
                delta.logprobs += update.logprobs[-1:]
                if self.choice_request.options.include_stop:
                    delta.events += detokenizer.read(end)
        if reason:
            delta.events += detokenizer.finish(complete=reason == "stop")
            self.finish_reason = "stop" if reason == "stop" else "length"
        if detokenizer.stopped:
            self.finish_reason = "stop"
            self.stop_reason = detokenizer.stop_string
            self.continuation = None
        if detokenizer.ends_in_incomplete_call:
            self.finish_reason = "length"  # Only this reason tells every client not to run the call.

    def _limit_lines(self, limiter: LineLimiter, delta: Delta) -> None:
        """Cut a code completion before the first line that breaks the request's line limits."""
        text = limiter.feed("".join(event.text for event in delta.events), self.last_token_at - self.first_token_at)
        if limiter.reached:
            self.finish_reason, self.stop_reason = "length", None
        elif self.finish_reason:
            text += limiter.flush()
        delta.events = [OutputEvent("content", text)] if text else []

    def _add(self, tokens: Sequence[int], delta: Delta) -> None:
        """Append tokens to the answer, up to the first stop string."""
        for token in tokens:
            delta.tokens.append(token)
            self._output.append(token)
            delta.events += self._detokenizer.read(token)
            if self._detokenizer.stopped:
                break

    def _continue_with(self, inserted: list[int], update: Update, delta: Delta) -> None:
        """Put `inserted` in place of the end token, and prepare the request that continues the answer.

        That request is cheap, because the prefix cache holds everything before the end token.
        """
        request = self.choice_request.request
        quoted = inserted == [update.tokens[-1]]  # The end token itself is kept, as text that the model quotes.
        before = len(delta.tokens)
        self._add(inserted[: request.max_tokens - len(self._output)], delta)
        if (count := request.sampling.logprobs) is not None:
            forced = [Logprobs(0.0, ((token, 0.0),)[:count]) for token in delta.tokens[before:]]
            delta.logprobs += update.logprobs[-1:] if quoted else forced
        tokens_left = request.max_tokens - len(self._output)
        if tokens_left == 0:
            return
        min_tokens = max(request.sampling.min_tokens - len(self._output), 0)
        if not quoted:
            min_tokens = max(min_tokens, 1)  # Otherwise the model could end again at once.
        constraint = None
        if isinstance(request.constraint, AnswerConstraint):
            constraint = request.constraint.budget_after(self._output)
        self.continuation = replace(
            request,
            prompt=[*request.prompt, *self._output],
            max_tokens=tokens_left,
            sampling=replace(request.sampling, min_tokens=min_tokens),
            prompt_logprobs=None,
            progress=Progress(),
            echo=None,
            constraint=constraint,
            continued_tokens=len(self._output),
        )
