"""A client for tests that hold a real server to transformers' greedy answers, token by token."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import torch

from tests.support.models.checkpoints import oracle_logits
from tests.support.waiting import until


def ids(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(1, 250) for _ in range(length)]


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@dataclass
class Reply:
    prompt: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    logprobs: list = field(default_factory=list)
    cached: int = 0
    error: str | None = None


class Client:
    def __init__(self, server, model):
        """`model` is transformers' copy of what the server serves."""
        self.server = server
        self.model = model
        self.http = httpx.Client(base_url=server.url, timeout=300, trust_env=False)

    def status(self):
        return self.http.get("/status").json()

    def stats(self):
        return self.status()["stats"]

    def stream(self, prompt, max_tokens=6, on_tokens=lambda tokens: None, **fields):
        """`prompt` is token ids, or chat messages."""
        is_chat = isinstance(prompt[0], dict)
        body = {
            "messages" if is_chat else "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        reply = Reply()
        with self.http.stream(
            "POST", "/v1/chat/completions" if is_chat else "/v1/completions", json=body | fields
        ) as raw:
            if raw.is_error:
                return Reply(error=json.loads(raw.read())["error"]["message"])
            for event in (json.loads(line[5:]) for line in raw.iter_lines() if line.startswith("data: {")):
                if "error" in event:
                    reply.error = event["error"]["message"]
                if event.get("usage"):
                    reply.cached = event["usage"]["prompt_tokens_details"]["cached_tokens"]
                for part in [event, *event.get("choices", [])]:
                    reply.prompt = part.get("prompt_token_ids") or reply.prompt
                    reply.tokens += part.get("token_ids") or []
                    reply.logprobs += (part.get("logprobs") or {}).get("token_logprobs") or []
                    reply.reasoning += part.get("delta", {}).get("reasoning_content") or ""
                    reply.text += part.get("delta", {}).get("content") or ""
                on_tokens(reply.tokens)
        return reply

    def ask(self, prompt, max_tokens=6, **options):
        """A reply that is whole and right."""
        reply = self.stream(prompt, max_tokens, **options)
        assert (reply.error, len(reply.tokens)) == (None, max_tokens)
        self.assert_greedy(reply)
        return reply

    def assert_greedy(self, reply):
        if reply.tokens:
            logits = oracle_logits(self.model, reply.prompt + reply.tokens[:-1])[len(reply.prompt) - 1 :]
            shortfall = logits.max(-1).values - logits[torch.arange(len(logits)), reply.tokens]
            assert shortfall.max() < 1e-3, f"token {int(shortfall.argmax())} is not transformers' choice"

    def assert_nothing_is_held(self):
        until(lambda: not any(map(self.stats().get, ["running", "waiting", "slots_used", "pages_used"])), 60)
