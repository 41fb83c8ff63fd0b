"""The real HTTP layer on a loopback port, over an engine that says what the test tells it to."""

import asyncio
import base64
import contextlib
import io
import json
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass

import httpx
import tokenizers
import uvicorn
from PIL import Image

from tandem.api.app import create_app
from tandem.connections import BoundedServer
from tandem.contracts.model_config import ModelConfig, RopeConfig, VisionConfig
from tandem.contracts.request import DraftCount, Logprobs, Update
from tandem.engine.interface import EngineStats
from tandem.settings import EngineSettings, ServerSettings


def allows(mask, token):
    return mask is None or bool(mask[token >> 3] >> (token & 7) & 1)


def call(name, **arguments):
    """A tool call as the model writes it."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def user(content):
    return {"role": "user", "content": content}


def png_base64(colour, size=(96, 64)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def image_part(colour, size=(96, 64)):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png_base64(colour, size)}"}}


@dataclass
class Script:
    text: str = "Hm.\n</think>\n\nHello."
    tokens: tuple = ()
    """Instead of the text."""
    step: int = 3
    """Tokens in each update."""
    stall: float = 0.0
    pause: float = 0.0
    error: str | None = None
    """Ends the answer instead of the end token."""


class ScriptedGeneration:
    def __init__(self, engine, request, script):
        self.engine, self.request, self.script = engine, request, script
        self.cached = engine.cached_prefix(request)
        self.over = False
        request.progress.cached_tokens, request.progress.scheduled_at = self.cached, time.perf_counter()

    def cancel(self):
        self.over = True

    def __aiter__(self):
        return self._updates()

    def _tokens(self):
        """The script; where a mask forbids its next token, the first token allowed comes first."""
        script, request = self.script, self.request
        wanted = [*(script.tokens or self.engine.encode(script.text)), *([] if script.error else [self.engine.end])]
        wanted.reverse()
        while wanted:
            mask = request.constraint.masks([])[0] if request.constraint else None
            if allows(mask, wanted[-1]):
                token = wanted.pop()
            else:
                token = next(t for t in (self.engine.end, *range(len(mask) * 8)) if allows(mask, t))
            if request.constraint:
                request.constraint.advance([token])
            yield token

    async def _updates(self):
        request, script = self.request, self.script
        scheduled_at = time.perf_counter()
        await asyncio.sleep(script.stall)
        step = []
        for count, token in enumerate(self._tokens(), 1):
            step.append(token)
            reason = "length" if count == request.max_tokens else None
            reason = "stop" if token in request.sampling.stop_token_ids else reason
            if reason or len(step) == script.step:
                scored = request.prompt[1:] if count == len(step) and request.prompt_logprobs is not None else []
                yield Update(
                    tuple(step),
                    self._scores(step, request.sampling.logprobs),
                    self._scores(scored, request.prompt_logprobs),
                    draft_counts=(DraftCount("drafter", script.step - 1, len(step) - 1),),
                    cached_tokens=self.cached,
                    scheduled_at=scheduled_at,
                    finish_reason=reason,
                )
                if reason or self.over:
                    self.over = True
                    return
                step = []
                await asyncio.sleep(script.pause)
        self.over = True
        yield Update(tuple(step), finish_reason="error" if script.error else "length", error=script.error)

    @staticmethod
    def _scores(tokens, count):
        if count is None:
            return ()
        return tuple(
            Logprobs(-0.5, ((token, -0.5), *((other, -2.0 - other) for other in range(count)))[:count])
            for token in tokens
        )


class ScriptedEngine:
    """A prompt hits the cache at the boundaries of earlier prompts, as on a model with recurrent state."""

    max_requests = 1024

    def __init__(self, tokenizer, end, max_model_len):
        self.tokenizer, self.end, self.max_model_len = tokenizer, end, max_model_len
        self.reset()

    def reset(self):
        self.scripts = [Script()]
        self.generations = []
        self.first_cached = 0
        self.pools = [2 * self.max_model_len]
        self.refusal = self.problem = None

    def say(self, *texts, **options):
        """One text for each coming request; the last is repeated."""
        self.scripts = [Script(text, **options) for text in texts]

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    @property
    def request(self):
        return self.generations[-1].request

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt, skip_special_tokens=False)

    def cached_prefix(self, request):
        recent = self.generations[self.first_cached :][-8:]
        earlier = [each.request for each in recent if each.request.cache_salt == request.cache_salt]
        hits = [at for old in earlier for at in old.boundaries if old.prompt[:at] == request.prompt[:at]]
        return max(hits, default=0)

    def submit(self, request):
        assert request.max_tokens >= 1 and len(request.prompt) + request.max_tokens <= self.max_model_len
        if self.refusal:
            raise self.refusal
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        self.generations.append(ScriptedGeneration(self, request, script))
        return self.generations[-1]

    def reset_prefix_cache(self):
        self.first_cached = len(self.generations)
        done = Future()
        done.set_result(None)
        return done

    def unhealthy_reason(self):
        return self.problem

    def stats(self):
        running = sum(not generation.over for generation in self.generations)
        return EngineStats(running=running, pages_used=running, pages_total=8, step_tokens=((4, 3), (64, 1)))

    def status(self):
        replicas = [{"state": "serving", "trouble": None, "kv_cache_tokens": tokens} for tokens in self.pools]
        return {"weight_format": "fp8", "drafter": "mtp", "ranks": [], "replicas": replicas}


class Client(httpx.Client):
    engine: ScriptedEngine

    @property
    def url(self):
        return str(self.base_url).rstrip("/")

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, messages="Hi", **body):
        return self.ok(
            "/v1/chat/completions", messages=[user(messages)] if isinstance(messages, str) else messages, **body
        )

    def events(self, path, **body):
        response = self.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        data = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        return [json.loads(item) for item in data if item != "[DONE]"]


def model_config(tokenizer):
    find = tokenizer.token_to_id if tokenizer else {"<|im_end|>": 2, "<|endoftext|>": 0, "<|image_pad|>": 3}.get
    vision = VisionConfig(1, 8, 8, 1, 16, 2, 2, 4, find("<|image_pad|>"), 64 * 64, 512 * 512, (0.5,) * 3, (0.5,) * 3)
    vocab_size = (tokenizer.get_vocab_size() if tokenizer else 300) + 37
    ends = (find("<|im_end|>"), find("<|endoftext|>"))
    rope = RopeConfig((1.0,), (0,))
    return ModelConfig(
        "qwen3_5", ("attention",), vocab_size, 8, 8, 1, 1, 8, True, 1e-6, rope, 4096, True, True, ends, vision=vision
    )


@contextlib.contextmanager
def scripted_server(folder, max_model_len=8192, **settings):
    """`folder` holds the tokenizer and the template, or neither."""
    path = folder / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path)) if path.exists() else None
    config = model_config(tokenizer)
    engine = ScriptedEngine(tokenizer, config.eos_token_ids[0], max_model_len)
    server_settings = ServerSettings(**{"served_model_names": ("mini",)} | settings)
    app = create_app(engine, config, str(folder), EngineSettings(str(folder)), server_settings)
    server = BoundedServer(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2))
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120, trust_env=False
            ) as client:
                client.engine, client.service = engine, app.state.service
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
