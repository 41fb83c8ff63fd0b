"""Makes the soak's own load: conversations of mixed lengths and turns."""

import math
import random
from collections.abc import Generator

from tandem.qualify import prompts
from tandem.qualify.reply import Call, Reply

Conversation = Generator[Call, Reply, None]


def conversation(rng: random.Random, context: int) -> Conversation:
    """Yields each call and is sent its reply. No prompt is much longer than `context` tokens."""
    choice = rng.random()
    if choice < 0.25:
        yield prompts.story(rng.randrange(2**31), rng.choice((64, 256, 512)))
    elif choice < 0.45:
        tokens = int(math.exp(rng.uniform(math.log(min(64, context)), math.log(context))))
        call = prompts.recall(tokens, rng, rng.random())
        for _ in range(rng.choice((1, 2))):  # The second time is a cache hit.
            yield call
    elif choice < 0.75:
        call = _question(rng)
        yield prompts.thinking(call) if rng.random() < 0.25 else call
    else:
        yield from _turns(rng, context)


def _question(rng: random.Random) -> Call:
    choice = rng.random()
    if choice < 0.25:
        return prompts.multiply(rng.randint(2, 25), rng.randint(2, 25))
    if choice < 0.5:
        return prompts.capital(rng.choice(list(prompts.CAPITALS)))
    if choice < 0.75:
        return prompts.count(rng.randint(10, 60))
    return prompts.repeat(rng.randint(14, 70), rng)


def _turns(rng: random.Random, context: int) -> Conversation:
    """Yield the turns of one conversation. Each turn extends the last, as an agent's turns do."""
    messages = [prompts.user(f"My number is {rng.randrange(1000, 10_000)}.")]
    reply = yield prompts.chat("first turn", messages, 48)
    for _ in range(rng.randint(1, 5)):
        question = _question(rng)
        if (reply.prompt_tokens or 0) + (reply.completion_tokens or 0) + 100 > context:
            break
        messages = [*messages, prompts.assistant(reply.text), *question.body["messages"]]
        reply = yield prompts.chat("later turn", messages, question.body["max_tokens"])
    yield prompts.chat("last turn", [*messages, prompts.assistant(reply.text), prompts.user("What is my number?")], 48)
