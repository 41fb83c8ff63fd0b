"""Asks a server one of the trained DFlash2 miniature's prompts, and counts its drafts."""

from typing import NamedTuple

import httpx


class Answer(NamedTuple):
    text: str
    tokens: int
    accepted: int
    rounds: int
    cached_tokens: int


def ask(url, case):
    body = {"messages": [{"role": "user", "content": case["prompt"]}], "temperature": 0, "max_tokens": 1000}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600).json()
    usage, timings = reply["usage"], reply["timings"]
    return Answer(
        reply["choices"][0]["message"]["content"],
        usage["completion_tokens"],
        timings["draft_n_accepted"],
        timings["draft_n"] // 7,
        usage["prompt_tokens_details"]["cached_tokens"],
    )
