"""`tandem connect CLIENT [URL]`: a client's settings, filled in from the running server."""

import asyncio
import re
import sys

from tandem.cli.client_settings import CLIENTS, Served
from tandem.cli.flags.parser import FlagParser
from tandem.cli.flags.qualify import key_from_environment
from tandem.errors import TandemError, nearest
from tandem.qualify.client import Endpoint, json_object
from tandem.qualify.reports.document import printable

_ALIASES = {"claude": "claude-code", "qwen": "qwen-code", "openwebui": "open-webui"}
_SMALL_CONTEXT = 32_768


def main(argv: list[str]) -> int:
    parser = FlagParser("tandem connect", "Print a client's settings for a running server. No key is printed.")
    parser.add_argument("client", metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s")
    parser.add_argument("--model", help="Default: the first that the server lists")
    parser.add_argument("--api-key", help="Default: TANDEM_API_KEY, else VLLM_API_KEY")
    _, options = parser.parse(argv)
    name = re.sub(r"[\s_]+", "-", options.client.strip().lower())
    if (name := _ALIASES.get(name, name)) not in CLIENTS:
        parser.error(f"{options.client!r} is not one of {', '.join(CLIENTS)}.{nearest(name, list(CLIENTS))}")

    url = options.url if "://" in options.url else f"http://{options.url}"
    served = asyncio.run(_describe(Endpoint(url, options.model, options.api_key or key_from_environment())))
    settings = CLIENTS[name](served)
    # Only the settings go to stdout, so that they can be redirected into their file.
    for place, text in settings.files.items():
        print(f"# {place}", file=sys.stdout if len(settings.files) > 1 else sys.stderr, flush=True)
        print(text.rstrip("\n") + "\n", flush=True)
    notes = [settings.key_note if served.needs_key else "", settings.note]
    if settings.agent and not served.tools:
        notes.append("This model's chat template has no tool calls, which this client needs.")
    if settings.agent and served.context < _SMALL_CONTEXT:
        notes.append(f"A context of {served.context:,} tokens may not hold this client's own instructions.")
    for note in filter(None, notes):
        print(f"# {note}", file=sys.stderr)
    return 0


async def _describe(endpoint: Endpoint) -> Served:
    async with endpoint.connected():
        status = json_object(await endpoint.get(endpoint.root + "/status"))
    if "requires_key" not in status:
        raise TandemError(f"{endpoint.root} is not a Tandem server of this version. Check the URL, or upgrade it.")
    if not endpoint.entry:
        served = printable(", ".join(status["served_model_names"]))
        raise TandemError(f"The server has no model {endpoint.model!r}. It has: {served}.")
    return Served(
        root=endpoint.root,
        model=endpoint.model,
        context=status["max_model_len"],
        vision=status["vision"],
        tools=status["tool_call_format"] is not None,
        reasoning=status["reasoning"],
        needs_key=status["requires_key"],
        launch_arguments=status["launch_arguments"],
    )
