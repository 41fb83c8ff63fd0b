"""Runs `tandem chat URL`, a conversation with any OpenAI-compatible server in the terminal."""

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
from tandem.qualify.client import base_url
from tandem.qualify.reply import Assembler, Reply, error_message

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
    """Unlike the qualifying commands, this one writes no report, so its URL may hold a password."""
    scheme, userinfo, rest = re.fullmatch(r"(\w+://)?(?:([^/]*)@)?(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
    return httpx.URL(base_url(f"{scheme or 'http://'}{rest}")).copy_with(userinfo=(userinfo or "").encode())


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
        """Return whether the line was a command."""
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
        reply = Reply()
        assembler = Assembler(reply, streamed=True)
        with self._request("POST", "chat/completions", body) as response:
            for data in response.iter_bytes():
                thought, said = len(reply.reasoning), len(reply.text)
                assembler.feed(data, time.perf_counter())
                self._aside(reply.reasoning[thought:])
                if reply.reasoning and reply.text and not said:
                    self._aside("\n\n")
                print(_plain(reply.text[said:]), end="", flush=True)
        print(flush=True)
        if reply.failure:
            raise TandemError(f"The server gave up: {_plain(reply.failure.detail)}")
        if reply.finish_reason is None:
            raise TandemError("The stream ended before the answer did.")
        thinking = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        self._messages = [*messages, {"role": "assistant", "content": reply.text} | thinking]
        if reply.completion_tokens is not None:
            self._aside(_figures(reply))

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
                    raise TandemError(
                        f"The server answered {reply.status_code}: {_plain(error_message(reply.read()))}{cure}"
                    )
                yield reply
        except httpx.HTTPError as error:
            raise TandemError(f"No answer from {where} ({_plain(str(error))}). Is the server running?") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TandemError(f"{where} does not answer in the OpenAI API's form. Check the URL.") from None


def _figures(reply: Reply) -> str:
    parts = [f"{reply.completion_tokens} tokens"]
    if reply.decode_rate:
        parts.append(f"{reply.decode_rate:.1f} tok/s")
    if reply.cached_tokens:
        parts.append(f"{reply.cached_tokens} of {reply.prompt_tokens} prompt tokens cached")
    if reply.finish_reason == "length":
        parts.append("cut off at the token limit")
    return f"[{', '.join(parts)}]\n"
