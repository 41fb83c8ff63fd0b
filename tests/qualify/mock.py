"""A scripted OpenAI-compatible server that answers rightly until it is told to rot."""

import base64
import contextlib
import io
import json
import math
import random
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from PIL import Image

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Spain": "Madrid"}
LAYOUT = (
    "\n\n"
    + "-" * 100
    + "\n\n```python\n# "
    + "=" * 110
    + "\ngrid = [\n"
    + "    [0, 0, 0, 0, 0, 0],\n" * 12
    + "]\n```\n\n"
    "| a | b | c |\n|" + "-" * 40 + "|---|---|\n" + "| yes | no | no |\n" * 14
)
ROTTEN_TEXT = {
    "wall": "!" * 80,
    "loop": "and then the fox said that " * 30,
    "broken text": "The c\ufffd\ufffdital \ufffd is \x00 Paris",
    "null content": None,
    "empty content": "",
    "one-token answer": "The",
    "wrong answer": "It is hard to say, but it could well be 12 or else Lyon.",
}
BOS, LIKELY, RIVAL = 1, 2, 3
ROTS = [*ROTTEN_TEXT, "stall", "cut stream", "server error"]


class Cut(Exception):
    pass


def tokens_of(text):
    return re.findall(r"\d| ?[^\W\d]+|\s|\S", text)


class Mock:
    """`rot` begins after `healthy` generations. `edit(prompt, text, body)` rewrites any answer."""

    def __init__(self, rot=None, healthy=0, edit=None, key=None, refuses=(), plain=False, sleep=None, pace=0.0):
        self.rot, self.healthy, self.edit, self.key, self.refuses = rot, healthy, edit, key, refuses
        self.plain = plain
        """No metrics, cache figures, raw route or features."""
        self.sleep, self.pace = sleep or time.sleep, pace
        self.model, self.version, self.status, self.health = "mock", "1.0", None, 200
        self.margin, self.accepts, self.others_running, self.ignores_salt = 5.0, (9, 7, 4), 0, False
        self.bodies, self.seen, self.finished = [], [], 0
        self.closing = threading.Event()

    def respond(self, path, authorization, body):
        """(status, content type, chunks)."""

        def whole(value, status=200):
            return status, "application/json", [json.dumps(value).encode()]

        if path.startswith("/v1") and self.key and authorization != f"Bearer {self.key}":
            return whole({"error": {"message": "wrong key"}}, 401)
        if path == "/v1/chat/completions" or (path == "/v1/completions" and not self.plain):
            if refused := [name for name in self.refuses if name in body]:
                return whole({"detail": f"Unexpected fields: {refused}"}, 422)
            if body["model"] != self.model:
                return whole({"error": {"message": "no such model"}}, 404)
            self.bodies.append(body)
            rot = self.rot if len(self.bodies) > self.healthy else None
            if rot == "server error":
                return whole({"error": {"message": "engine dead"}}, 500)
            return 200, "text/event-stream" if body.get("stream") else "application/json", self._generate(body, rot)
        if path == "/v1/models":
            return whole({"data": [{"id": self.model, "created": time.time(), "max_model_len": 10_000}]})
        if path == "/metrics" and not self.plain:
            return 200, "text/plain", [self._metrics().encode()]
        if path == "/health":
            return whole({}, self.health)
        known = {"/version": {"version": self.version}, "/status": self.status}.get(path)
        return whole(known) if known else whole({"detail": "Not Found"}, 404)

    def _metrics(self):
        n = self.finished
        series = {
            "num_requests_running": self.others_running,
            'request_success_total{finished_reason="stop"}': n,
            "spec_decode_num_drafts_total": 10 * n,
            "spec_decode_num_draft_tokens_total": 30 * n,
            "spec_decode_num_accepted_tokens_total": sum(self.accepts) * n,
        }
        for position, count in enumerate(self.accepts):
            series[f'spec_decode_num_accepted_tokens_per_pos_total{{position="{position}"}}'] = count * n
        return "".join(f"vllm:{name} {value}\n" for name, value in series.items())

    def _answer(self, prompt, last, body):
        if isinstance(last, list):
            image = Image.open(io.BytesIO(base64.b64decode(last[0]["image_url"]["url"].partition(",")[2])))
            names = {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow"}
            sides = [names[tuple(v // 128 for v in image.getpixel((x, 0)))] for x in (0, image.width - 1)]
            return "The left is {} and the right is {}.".format(*sides)
        if "response_format" in body and not self.plain:
            return '{"capital": "Lima", "size": "large"}'
        if "prompt" in body:
            return " Paris." if "France" in last else " 6, 7, 8, 9"
        if found := re.search(r"(\d+)\*(\d+)", last):
            return str(int(found[1]) * int(found[2]))
        if found := re.search(r"Count from 1 to (\d+)", last):
            return ", ".join(map(str, range(1, int(found[1]) + 1)))
        if found := re.search(r"capital of (\w+)", last):
            return f"It is {CAPITALS[found[1]]}."
        if last.startswith(("Repeat: ", "27")):
            return last.removeprefix("Repeat: ")
        if last.endswith(("code?", "number?")):
            return "It is " + re.search(r"(?:code|number) is (\d+)", prompt)[1]
        rng = random.Random(body.get("seed"))
        words = [rng.choice(("fox", "owl", "ran", "far", "sang", "home", "and", "slept")) for _ in range(700)]
        return " ".join(words) if body.get("ignore_eos") else " ".join(words[:20]) + LAYOUT

    def _generate(self, body, rot):
        contents = [body["prompt"]] if "prompt" in body else [m["content"] for m in body["messages"]]
        prompt = " ".join(c if isinstance(c, str) else "image " * 64 for c in contents)
        text = self._answer(prompt, contents[-1], body)
        salt = None if self.ignores_salt else body.get("cache_salt")
        cached = max((len(tokens_of(p)) for s, p in self.seen[-50:] if s == salt and prompt.startswith(p)), default=0)
        self.seen.append((salt, prompt))
        text = self.edit(prompt, text, body | {"cached": cached}) if self.edit else text
        text = ROTTEN_TEXT.get(rot, text)
        every = tokens_of(text or "")
        tokens = [text] if rot == "loop" else every[: body["max_tokens"]]
        finish = "length" if len(every) > body["max_tokens"] else "stop"
        usage = {"prompt_tokens": len(tokens_of(prompt)), "completion_tokens": len(tokens)}
        extra = {}
        if not self.plain:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if not self.plain and not rot and body.get("chat_template_kwargs", {}).get("enable_thinking"):
            extra = {"reasoning": "Let me think."}
        if not self.plain and not rot and "tools" in body and len(contents) == 1 and "<tool_call>" not in text:
            function = {"name": "get_weather", "arguments": '{"city": "Madrid", "days": 3}'}
            extra, tokens, finish = {"tool_calls": [{"index": 0, "function": function}]}, [], "tool_calls"

        def choice(key, piece, **more):
            return {"text": piece or ""} if "prompt" in body else {key: {"content": piece, **more}}

        def event(value):
            return b"data: " + json.dumps(value).encode() + b"\n\n"

        self.sleep(20 * self.pace)
        for _ in range(300 if rot == "stall" else 0):
            yield event({"choices": [choice("delta", "")]}) if body.get("stream") else b" "
            if self.closing.wait(0.2):
                break
        if not body.get("stream"):
            if rot == "cut stream":
                raise Cut
            message = choice("message", None if text is None else "".join(tokens), **extra)
            self.finished += 1
            yield json.dumps({"choices": [message | {"finish_reason": finish}], "usage": usage}).encode()
            return
        yield event({"choices": [choice("delta", None if text is None else "", **extra)]})
        for start in range(0, len(tokens), 4):
            piece = choice("delta", "".join(tokens[start : start + 4]))
            if body.get("logprobs") and not self.plain:
                top = [{"logprob": -0.5}, {"logprob": -0.5 - self.margin}]
                piece["logprobs"] = {"content": [{"token": t, "top_logprobs": top} for t in tokens[start : start + 4]]}
            yield event({"choices": [piece]})
            if rot == "cut stream":
                raise Cut
            self.sleep(self.pace)
        self.finished += 1
        yield event({"choices": [choice("delta", None) | {"finish_reason": finish}]})
        yield event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"

    def transport(self):
        """In this process, with no socket, so that a test's clock decides every timing."""

        def handle(request):
            body = json.loads(request.content or "{}")
            status, kind, chunks = self.respond(request.url.path, request.headers.get("authorization"), body)

            async def stream():
                for chunk in chunks:
                    yield chunk

            return httpx.Response(status, headers={"content-type": kind}, content=stream())

        return httpx.MockTransport(handle)

    @contextlib.contextmanager
    def serving(self):
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
                status, kind, chunks = mock.respond(self.path, self.headers.get("authorization"), body)
                with contextlib.suppress(Cut, ConnectionError):
                    self.send_response(status)
                    self.send_header("content-type", kind)
                    self.end_headers()
                    for chunk in chunks:
                        self.wfile.write(chunk)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1"
            finally:
                self.closing.set()
                server.shutdown()


class Scorer(Mock):
    """Also scores prompts, as vLLM does. A token is a character. Predictions change from depth `worse_from` on."""

    def __init__(self, worse_from=math.inf, shift=0, lacks=None):
        super().__init__()
        self.worse_from, self.shift, self.lacks = worse_from, shift, lacks

    def respond(self, path, authorization, body):
        if path == "/tokenize" and self.lacks != "/tokenize":
            tokens = [ord(c) + (self.shift if ord(c) > 127 else 0) for c in body["prompt"]]
            reply = {"tokens": [BOS, *tokens] if body["add_special_tokens"] else tokens}
        elif path == "/v1/completions":
            assert not body.get("stream") and body["max_tokens"] > 0 and body["prompt_logprobs"] <= 20
            self.bodies.append(body)
            entries = [self.entry(token, depth) for depth, token in enumerate(body["prompt"][1:])]
            reply = {"choices": [{"text": "x"} if self.lacks else {"prompt_logprobs": [None, *entries]}]}
        else:
            return super().respond(path, authorization, body)
        return 200, "application/json", [json.dumps(reply).encode()]

    def entry(self, token, depth):
        shares = (0.125, 0.25, 0.5) if depth >= self.worse_from else (0.25, 0.5, 0.125)
        pairs = zip((token, LIKELY, RIVAL), shares, strict=True)
        return {str(each): {"logprob": math.log(share), "rank": 1, "decoded_token": chr(each)} for each, share in pairs}
