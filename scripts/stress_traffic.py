"""The clients of stress.py: requests whose answers are known, and what became of each."""

import contextlib
import http.client
import json
import math
import random
import threading
import time
from collections import Counter
from typing import Any

Json = dict[str, Any]

DISCONNECT_SHARE, GRAMMAR_SHARE, CHOICES_SHARE, SALT_SHARE = 0.1, 0.2, 0.1, 0.3


class Traffic:
    """Each client is a thread around `http.client`, which costs far less than the server's side of a request."""

    def __init__(self, port: int, cases: list[Json], patience: float) -> None:
        self.port, self.cases, self.patience = port, cases, patience
        self.counts: Counter[str] = Counter()
        self.features: Counter[str] = Counter()
        """Among the right answers."""
        self.harmless_since = 0.0
        """When the last corrupted worker died, or infinity while one lives. Requests that end later, but began
        earlier, may be wrong. Those count as "spoiled"."""
        self.shared_salt = "0"
        self.spoiled_with_shared_salt = 0
        self.stop = threading.Event()
        self._to_repeat: list[tuple[Json, Json, Json]] = []
        self._lock = threading.Lock()

    def new_shared_salt(self) -> None:
        with self._lock:
            self.shared_salt = str(int(self.shared_salt) + 1)
            self.spoiled_with_shared_salt = 0

    def client(self, seed: int) -> None:
        dice, connection = random.Random(seed), http.client.HTTPConnection("127.0.0.1", self.port)
        while not self.stop.is_set():
            case, body, expect = self._next_request(dice)
            leaves = dice.random() < DISCONNECT_SHARE
            seconds = 10 ** dice.uniform(-2, 0.5) if leaves else self.patience
            began = time.perf_counter()
            try:
                replies = assemble(post(connection, "/v1" + case["path"], body, seconds), body.get("n", 1))
            except TimeoutError:
                verdict, detail = "disconnected" if leaves else "lost", "no answer in time"
            except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
                verdict, detail = "lost", repr(error)
            else:
                wrong = {key: one.get(key) for one in replies for key in expect if one.get(key) != expect[key]}
                verdict, detail = "wrong" if wrong else "right", str(wrong)
            if verdict != "right":
                connection.close()
            if verdict == "wrong" and began < self.harmless_since:
                verdict = "spoiled"
            if verdict in ("wrong", "lost"):
                print(f"{verdict}: {case['name']} with {features_of(body)}: {detail[:300]}", flush=True)
            with self._lock:
                self.counts.update(["sent", verdict])
                if verdict == "spoiled":
                    self._to_repeat.append((case, body, expect))
                    if body["cache_salt"] == self.shared_salt:
                        self.spoiled_with_shared_salt += 1
                self.features.update(features_of(body) if verdict == "right" else [])
        connection.close()

    def _next_request(self, dice: random.Random) -> tuple[Json, Json, Json]:
        """Return a case, a body and the expected answer. Each spoiled request is sent again once its worker is dead."""
        with self._lock:
            if self._to_repeat and self.harmless_since < math.inf:
                return self._to_repeat.pop()
        case = dice.choice(self.cases)
        return case, *vary(case, dice, self.shared_salt)


def vary(case: Json, dice: random.Random, shared_salt: str) -> tuple[Json, Json]:
    """A body made from the case, and what each of its choices must be."""
    body, expect = {"temperature": 0, "stream": dice.random() < 0.6, **case["body"]}, dict(case["expect"])
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    body["cache_salt"] = shared_salt
    if dice.random() < SALT_SHARE:  # Or every prompt would soon be a hit, and prefill would go untested.
        body["cache_salt"] = str(dice.random())
    whole_text = expect.get("text") and expect.get("finish_reason") == "stop" and not body.keys() & {"tools", "stop"}
    if whole_text and dice.random() < GRAMMAR_SHARE:
        # Either the model must pick its own answer from two, or the masks must force one that it would never give.
        other = f"Stress {dice.randrange(100)}."
        choices = dice.choice([[expect["text"], other], [other]])
        body["structured_outputs"], expect["text"] = {"choice": choices}, choices[0]
        expect.pop("completion_tokens", None)
    if dice.random() < CHOICES_SHARE:
        body["n"] = dice.choice([2, 3])
        if "completion_tokens" in expect:
            expect["completion_tokens"] *= body["n"]
    return body, expect


def features_of(body: Json) -> list[str]:
    parts = [part for one in body.get("messages", []) if isinstance(one["content"], list) for part in one["content"]]
    present = {
        "grammars": "structured_outputs" in body,
        "images": any(part["type"] == "image_url" for part in parts),
        "n > 1": "n" in body,
    }
    return [name for name in present if present[name]]


def post(connection: http.client.HTTPConnection, path: str, body: Json, seconds: float) -> list[Json]:
    deadline = time.perf_counter() + seconds
    if connection.sock is None:
        connection.connect()
    sock = connection.sock
    sock.settimeout(seconds)
    connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        data = bytearray()
        while piece := response.read1():
            data += piece
            if time.perf_counter() > deadline:
                raise TimeoutError
    if response.status != 200 or not body["stream"]:
        return [json.loads(data)]
    *events, end = [line[5:].strip() for line in data.split(b"\n") if line.startswith(b"data:")]
    return [json.loads(item) for item in events + [end] * (end != b"[DONE]")]


def assemble(events: list[Json], count: int) -> list[Json]:
    """A whole reply, or a stream's events: each choice in the form of a case's `expect`."""
    replies: list[Json] = [{"text": "", "reasoning": "", "tool_calls": []} for _ in range(count)]
    usage: Json = {}
    for event in events:
        if "error" in event:
            raise ValueError(event["error"])
        usage |= event.get("usage") or {}
        for choice in event["choices"]:
            reply = replies[choice["index"]]
            message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            reply["text"] += message.get("content") or ""
            reply["reasoning"] += message.get("reasoning_content") or ""
            if choice.get("finish_reason"):
                reply["finish_reason"] = choice["finish_reason"]
            for call in message.get("tool_calls") or []:
                if call.get("id"):
                    reply["tool_calls"].append({"name": call["function"]["name"], "arguments": ""})
                reply["tool_calls"][-1]["arguments"] += call["function"].get("arguments") or ""
    for reply in replies:
        reply["reasoning"] = reply["reasoning"].strip()
        reply["text"] = reply["text"].strip() if reply["tool_calls"] else reply["text"]
        for call in reply["tool_calls"]:
            with contextlib.suppress(ValueError):  # Arguments that are not JSON stay text, and make a wrong answer.
                call["arguments"] = json.loads(call["arguments"])
    return [usage | reply for reply in replies]
