"""`tandem chat URL`: a conversation with any OpenAI-compatible server, in the terminal."""

import base64
import contextlib
import json
import mimetypes
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from tandem.cli.flags.parser import FlagParser
from tandem.errors import TandemError

_HELP = "/image FILE attaches a picture, /think on|off switches thinking, /clear starts over, /exit leaves."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(argv: list[str]) -> int:
    parser = FlagParser("tandem chat", f"Talk to a running server. {_HELP}")
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s")
    parser.add_argument("--url", dest="named_url", metavar="URL", help="The same as the first argument")
    parser.add_argument("--model", "--model-name", help="Default: the first that the server lists")
    parser.add_argument("--api-key", help="Default: TANDEM_API_KEY, else VLLM_API_KEY")
    parser.add_argument("--system", "--system-prompt", help="A system message")
    parser.add_argument("--temperature", type=float, help="Default: the server's")
    parser.add_argument("--max-tokens", type=int, help="The longest answer")
    parser.add_argument("--no-thinking", action="store_true", help="Start with thinking off")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Send one message, print the answer and exit")
    _, options = parser.parse(argv)

    key = options.api_key or os.environ.get("TANDEM_API_KEY") or os.environ.get("VLLM_API_KEY")
    if key and not (key.isascii() and key.isprintable()):
        parser.error("The API key holds characters that cannot be sent in a header")
    base = _api_base(options.named_url or options.url)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    proxies = base.host not in ("127.0.0.1", "localhost", "::1")
    with httpx.Client(
        base_url=base, headers=headers, timeout=httpx.Timeout(600, connect=10), trust_env=proxies
    ) as http:
        fields = {"temperature": options.temperature, "max_tokens": options.max_tokens}
        chat = _Chat(http, {name: value for name, value in fields.items() if value is not None}, options.system)
        chat.fields["model"] = options.model or chat.first_model()
        if options.no_thinking:
            chat.command("/think off")
        if options.quick is not None:
            chat.ask(options.quick)
            return 0
        return chat.converse()


def _api_base(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise TandemError(f"{text!r} is not a URL: {error}.") from None
    return url if url.path.strip("/") else url.copy_with(path="/v1")


def _plain(text: str) -> str:
    """Escape sequences in a model's text must not drive the terminal."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else "\ufffd", text)


class _Chat:
    """Answers go to stdout; thinking, figures and errors to stderr, so that a pipe gets the answer alone."""

    def __init__(self, http: httpx.Client, fields: dict[str, Any], system: str | None) -> None:
        self.fields = fields
        self._http = http
        self._opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)
        self._images: list[dict[str, Any]] = []
        self._console = Console(stderr=True, highlight=False)

    def first_model(self) -> str:
        with self._request("GET", "models") as response:
            return json.loads(response.read())["data"][0]["id"]

    def converse(self) -> int:
        interactive, failed = sys.stdin.isatty(), False
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives input() line editing and history)
            self._aside(f"Talking to {self.fields['model']}. {_HELP}\n")
        while True:
            try:
                line = input("> " if interactive else "")
            except EOFError:
                line = "/exit"
            if line.strip() in ("/exit", "/quit"):
                return int(failed and not interactive)
            try:
                if line.strip() and not self.command(line):
                    self.ask(line)
            except KeyboardInterrupt:
                if not interactive:
                    raise
                self._aside("\n[stopped; that turn is forgotten]\n")
            except TandemError as error:
                failed = True
                self._aside(f"{error}\n", "red")

    def command(self, line: str) -> bool:
        """Whether the line was a command."""
        match line.strip().split(maxsplit=1):
            case ["/clear"]:
                self._messages, self._images = list(self._opening), []
            case ["/think", ("on" | "off") as state]:
                self.fields["chat_template_kwargs"] = {"enable_thinking": state == "on"}
            case ["/image", name]:
                self._attach(Path(name.strip("\"'")).expanduser())
            case ["/help" | "/think" | "/image", *_]:
                self._aside(_HELP + "\n")
            case _:
                return False
        return True

    def ask(self, text: str) -> None:
        content = [*self._images, {"type": "text", "text": text}] if self._images else text
        messages, self._images = [*self._messages, {"role": "user", "content": content}], []
        body = self.fields | {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        answer, thinking, finish, usage, first = "", "", None, None, 0.0
        with self._request("POST", "chat/completions", body) as response:
            for chunk in _events(response):
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
                    if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                        thinking += thought
                        self._aside(thought)
                    if piece := delta.get("content"):
                        if thinking and not answer:
                            self._aside("\n\n")
                        answer += piece
                        print(_plain(piece), end="", flush=True)
                    if not first and (thinking or answer):
                        first = time.monotonic()
        print(flush=True)
        if finish is None:
            raise TandemError("The stream ended before the answer did.")
        reply = {"role": "assistant", "content": answer} | ({"reasoning_content": thinking} if thinking else {})
        self._messages = [*messages, reply]
        if usage:
            self._aside(_figures(usage, time.monotonic() - first if first else 0.0, finish))

    def _attach(self, path: Path) -> None:
        try:
            data = base64.b64encode(path.read_bytes()).decode()
        except OSError as error:
            raise TandemError(f"Cannot read {path}: {error.strerror}.") from None
        kind = mimetypes.guess_type(path.name)[0] or "image/png"
        self._images.append({"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}})

    def _aside(self, text: str, style: str = "dim") -> None:
        self._console.out(_plain(text), style=style, end="")

    @contextlib.contextmanager
    def _request(self, method: str, route: str, body: dict[str, Any] | None = None) -> Iterator[httpx.Response]:
        where, content = self._http.base_url.copy_with(userinfo=b""), json.dumps(body) if body else None
        try:
            with self._http.stream(
                method, route, content=content, headers={"Content-Type": "application/json"}
            ) as reply:
                if not reply.is_success:
                    cure = " Give the key with --api-key." if reply.status_code == 401 else ""
                    raise TandemError(f"The server answered {reply.status_code}: {_message(reply.read())}{cure}")
                yield reply
        except httpx.HTTPError as error:
            raise TandemError(f"No answer from {where} ({_plain(str(error))}). Is the server running?") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TandemError(f"{where} does not answer in the OpenAI API's form. Check the URL.") from None


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    # Cut as bytes: httpx's own lines also end at U+2028, which JSON may hold unescaped.
    pending = b""
    for data in response.iter_bytes():
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                chunk = json.loads(payload)
                if chunk.get("error"):
                    raise TandemError(f"The server gave up: {_message(payload)}")
                yield chunk


def _message(body: bytes) -> str:
    try:
        return _plain(str(json.loads(body)["error"]["message"]))
    except (ValueError, LookupError, TypeError):
        return _plain(body[:300].decode(errors="replace"))


def _figures(usage: dict[str, Any], seconds: float, finish: str) -> str:
    tokens = usage.get("completion_tokens") or 0
    parts = [f"{tokens} tokens"]
    if tokens > 1 and seconds > 0:
        parts.append(f"{(tokens - 1) / seconds:.1f} tok/s")
    if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
        parts.append(f"{cached} of {usage.get('prompt_tokens')} prompt tokens cached")
    if finish == "length":
        parts.append("cut off at the token limit")
    return f"[{', '.join(parts)}]\n"
