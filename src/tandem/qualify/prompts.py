"""Builds the commands' prompts: plain questions that very small models can answer too, and prose of any length."""

import random
import re
from collections.abc import Sequence
from typing import Any

from tandem.qualify.reply import CHAT, RAW, Call, Reply

Message = dict[str, Any]

NOUNS = (
    *("apple", "baker", "basket", "bridge", "candle", "clock", "forest", "fox", "garden", "horse", "island"),
    *("ladder", "letter", "mirror", "mountain", "owl", "rabbit", "river", "sailor", "teacher", "tower", "village"),
)
_ADJECTIVES = ("brave", "bright", "clever", "curious", "distant", "golden", "heavy", "old", "quiet", "small", "tired")
_VERBS = ("carried", "crossed", "followed", "found", "greeted", "opened", "painted", "visited", "watched")
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Spain": "Madrid"}
TOKENS_PER_SENTENCE = 7
"""Six common words and a full stop are a token each in most vocabularies."""


def prose(tokens: int, rng: random.Random) -> list[str]:
    """Sentences that come to about this many tokens. Only `random()` is used: Python keeps its sequence fixed."""

    def pick(words: Sequence[str]) -> str:
        return words[int(rng.random() * len(words))]

    count = max(1, round(tokens / TOKENS_PER_SENTENCE))
    return [f"The {pick(_ADJECTIVES)} {pick(NOUNS)} {pick(_VERBS)} the {pick(NOUNS)}." for _ in range(count)]


def user(content: Any) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def chat(name: str, messages: str | list[Message], limit: int, answer: str | None = None, wordy: bool = False) -> Call:
    """Greedy, with thinking off."""
    body = {
        "messages": [user(messages)] if isinstance(messages, str) else messages,
        "max_tokens": limit,
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    return Call(name, CHAT, body, answer, wordy)


def raw(name: str, prompt: str, limit: int, answer: str | None = None) -> Call:
    return Call(name, RAW, {"prompt": prompt, "max_tokens": limit, "temperature": 0}, answer)


def thinking(call: Call) -> Call:
    return call.amended(chat_template_kwargs={"enable_thinking": True}, max_tokens=call.body["max_tokens"] + 512)


def multiply(a: int, b: int) -> Call:
    return chat(f"{a}*{b}", f"What is {a}*{b}?", 192, rf"(?<!\d){a * b}(?!\d)")


def count(end: int) -> Call:
    in_order = r"(?<!\d)" + r"\D+".join(str(number) for number in range(1, end + 1)) + r"(?!\d)"
    return chat(f"count to {end}", f"Count from 1 to {end}.", 5 * end + 42, in_order, wordy=True)


def capital(country: str) -> Call:
    return chat(f"capital of {country}", f"What is the capital of {country}?", 96, CAPITALS[country])


def repeat(tokens: int, rng: random.Random) -> Call:
    text = " ".join(prose(tokens, rng))
    return chat("repeat", f"Repeat: {text}", tokens + 32, re.escape(text), wordy=True)


def story(seed: int, limit: int = 256) -> Call:
    call = chat("story", f"Tell me a story about the {NOUNS[seed % len(NOUNS)]}.", limit, wordy=True)
    return call.amended(temperature=0.9, top_p=0.95, seed=seed)


def recall(tokens: int, rng: random.Random, depth: float = 0.5, padding: int = 0) -> Call:
    """Build a question about a code that is hidden at `depth` in about `tokens` tokens.

    Each unit of `padding` lengthens the text by one word.
    """
    code = rng.randrange(10_000, 100_000)
    sentences = prose(tokens - 40, rng)
    for index in range(padding):
        at = index % len(sentences)
        sentences[at] = sentences[at].replace(" the ", f" the {_ADJECTIVES[index % len(_ADJECTIVES)]} ")
    sentences.insert(int(depth * len(sentences)), f"The secret code is {code}.")
    return chat(f"recall in {tokens:,} tokens", " ".join(sentences) + " What is the secret code?", 32, str(code))


def chat_probes() -> list[Call]:
    memory = [user("My number is 7294."), assistant("Noted."), user("What is my number?")]
    return [
        multiply(17, 23),
        count(30),
        capital("France"),
        capital("Japan"),
        chat("earlier turn", memory, 48, "7294"),
    ]


def raw_probes() -> list[Call]:
    return [
        raw("raw capital", "The capital of France is", 12, "Paris"),
        raw("raw count", "1, 2, 3, 4, 5,", 16, r"6\D+7\D+8"),
    ]


def is_right(call: Call, reply: Reply) -> bool:
    answer = reply.text.rpartition("</think>")[2]
    return call.answer is not None and reply.failure is None and re.search(call.answer, answer) is not None


def context_ladder(longest: int) -> list[int]:
    """256, 512, 1024 and so on, ending with `longest`."""
    return [*(2**power for power in range(8, 24) if 2**power < 0.8 * longest), longest]
