"""Lists the flags of bench, compare, quality, soak and qualify, and those that tune adds to serve's."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tandem.errors import TandemError
from tandem.qualify.agents import OUTPUT_TOKENS, SYSTEM_TOKENS, TURN_TOKENS, AgentLoad
from tandem.qualify.bench import Protocol
from tandem.qualify.prompt_file import PromptFile, read_prompts
from tandem.qualify.qualification import CHECKS
from tandem.qualify.soak.run import SoakPlan
from tandem.qualify.units import parse_span

T = TypeVar("T")
N = TypeVar("N", int, float)
QUALITY_TOKENS = 32_768
QUALITY_CONTEXT = 16_384
_URL = "the API's base, as in http://HOST:PORT/v1"
_PROMPTS = "your own prompts: JSON lines of chat requests, or plain text with one prompt a line"
_STALL = "silence that counts as a stall (default: worked out from the server's pace)"


def bench_parser() -> argparse.ArgumentParser:
    parser = _parser("bench", "Measure the speed of an OpenAI-compatible server, and verify the conditions.")
    parser.add_argument("url", metavar="URL", help=_URL)
    parser.add_argument("--prompts", type=_path, metavar="FILE", help=_PROMPTS)
    _add_protocol(parser)
    add = parser.add_argument_group(
        "growing conversations",
        f"They share a system message of --prompt-tokens ({SYSTEM_TOKENS}, or what fits), "
        f"and each turn asks for --output-tokens ({OUTPUT_TOKENS}).",
    ).add_argument
    add("--agents", type=_number(int, 1, 1000), metavar="N", help="hold so many at once, in place of the benchmark")
    add("--turns", type=_number(int, 1, 10_000), metavar="N", help="turns in each (8)")
    add("--turn-tokens", type=_number(int, 1), metavar="N", help=f"tokens that each turn adds ({TURN_TOKENS})")
    return parser


def compare_parser() -> argparse.ArgumentParser:
    parser = _parser("compare", "Compare two servers in turns, or two saved runs. Exits 1 if B is slower than A.")
    parser.add_argument(
        "a", metavar="A", help="the baseline: a base URL, or a saved bench.json, qualify.json or their folder"
    )
    parser.add_argument("b", metavar="B", help="the candidate, likewise")
    parser.add_argument("--model-b", metavar="NAME", help="B's model (default: as for A)")
    parser.add_argument("--api-key-b", metavar="KEY", help="B's key (default: as for A)")
    parser.add_argument(
        "--threshold", type=_number(float, 0), default=3.0, metavar="PERCENT", help="the least difference to report (3)"
    )
    parser.add_argument("--prompts", type=_path, metavar="FILE", help=_PROMPTS)
    _add_protocol(parser)
    return parser


def quality_parser() -> argparse.ArgumentParser:
    parser = _parser("quality", "Record a server's log-probabilities on a text, or compare a server with a record.")
    parser.epilog = "Exit status: 0 measured, 2 could not run."
    add = parser.add_argument
    add("url", metavar="URL", help=_URL)
    add("--files", type=_path, nargs="+", metavar="PATH", help="text files or folders (default: Python's own text)")
    add("--against", type=_path, metavar="DIR", help="the --out folder of an earlier run, whose text is scored again")
    add("--tokens", type=_number(int, 2, 2**20), metavar="N", help=f"the most tokens to score ({QUALITY_TOKENS})")
    add("--context", type=_number(int, 2), metavar="N", help=f"the most tokens in one prompt ({QUALITY_CONTEXT})")
    return parser


def soak_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "soak", "Keep a server under load and watch its output. Run it again with the same --out to resume."
    )
    add = parser.add_argument
    add("url", metavar="URL", help=_URL)
    add("--duration", type=_span, default="168h", metavar="TIME", help="the time to cover (168h)")
    add(
        "--streams",
        "--concurrency",
        type=_number(int, 0, 1024),
        metavar="N",
        help="conversations at once (4; 1 with --proxy)",
    )
    add("--pause", type=_pause, default=SoakPlan.pause, metavar="TIME", help="a stream's rest between requests (0.1s)")
    add(
        "--max-context",
        type=_number(int, 64),
        default=SoakPlan.max_context,
        metavar="TOKENS",
        help="the longest prompt (32768)",
    )
    add("--probe-interval", type=_span, metavar="TIME", help="between probes (an eighth of the duration, at most 10m)")
    add("--stall-timeout", type=_span, metavar="TIME", help=_STALL)
    add(
        "--give-up-after",
        type=_span,
        metavar="TIME",
        help="an outage that ends the run (a quarter of the duration, at most 1h)",
    )
    add(
        "--max-incidents",
        type=_number(int, 1),
        default=SoakPlan.max_incidents,
        metavar="N",
        help="stop after so many (100)",
    )
    add(
        "--proxy",
        type=_number(int, 0, 65535),
        metavar="PORT",
        help="pass live traffic from this loopback port through the detectors",
    )
    add("--store-text", action="store_true", help="save the requests and answers of incidents in live traffic")
    return parser


def qualify_parser() -> argparse.ArgumentParser:
    parser = _parser("qualify", "Run every check against a server and write a report to share.")
    add = parser.add_argument
    add("url", metavar="URL", help=_URL)
    add("--reference", metavar="URL", help="a server whose greedy answers this one's must match")
    add("--reference-model", metavar="NAME", help="its model (default: as for URL)")
    add("--reference-api-key", metavar="KEY", help="its key (default: as for URL)")
    add("--soak", type=_path, metavar="DIR", help="the folder of a soak of this server (default: --out)")
    add("--streams", type=_number(int, 2, 1024), default=4, metavar="N", help="the most requests at once (4)")
    add(
        "--max-context",
        type=_number(int, 64),
        metavar="TOKENS",
        help="the longest prompt (default: up to 32768, while prompts stay quick)",
    )
    add("--require-recall", action="store_true", help="fail, however small the model, if it loses a code in a prompt")
    add("--stall-timeout", type=_span, metavar="TIME", help=_STALL)
    add("--skip", type=_list(_check), default=[], metavar="CHECKS", help=f"any of {', '.join(list(CHECKS)[1:])}")
    _add_protocol(parser)
    return parser


def add_tune_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Tuning").add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="The config to write. The same FILE resumes a search")
    add("--duration", type=_span, default="30m", metavar="TIME", help="The most time to take. Default: 30m")
    add("--timeout", type=_span, metavar="TIME", help="The most time for one set-up. Default: a third, at least 2m")
    add("--agents", type=_number(int, 1, 1000), default=4, metavar="N", help="Requests at once. Default: 4")
    add("--prompts", type=Path, metavar="FILE", help="Your own prompts, as for tandem bench. Default: agents' traffic")
    for name, meaning in (
        ("--prompt-tokens", "The agents' system message"),
        ("--turn-tokens", "The new text in each turn"),
        ("--output-tokens", "The length of each answer"),
    ):
        add(name, type=_number(int, 2, 2**24), metavar="N", help=f"{meaning}. Default: what the duration allows")
    add("--lossy", action="store_true", help="Also try quantised weights and an FP8 KV cache, and score their quality")
    add("--files", type=Path, nargs="+", metavar="PATH", help="The text on which --lossy scores, as for tandem quality")


def prompts_from(args: argparse.Namespace) -> PromptFile | None:
    if args.prompts is None:
        return None
    if args.prompt_tokens or getattr(args, "agents", None):
        raise TandemError("--prompts replaces the generated prompts. Leave out --prompt-tokens and --agents.")
    return read_prompts(args.prompts)


def protocol_from(args: argparse.Namespace, base: Protocol, own: PromptFile | None = None) -> Protocol:
    """Return `base`, changed by the flags that were given."""
    values = {name: getattr(args, name, None) for name in Protocol.__struct_fields__}
    if own:
        values |= {"prompt_tokens": [0], "prompts_hash": own.digest}
    return Protocol(**{name: getattr(base, name) if value is None else value for name, value in values.items()})


def agent_load_from(args: argparse.Namespace) -> AgentLoad | None:
    given = {name: value for name in AgentLoad.__struct_fields__ if (value := getattr(args, name))}
    if given and not args.agents:
        raise TandemError("--turns and --turn-tokens need --agents N.")
    if given and (args.concurrency or args.runs or len(args.prompt_tokens or ()) > 1):
        raise TandemError("--agents makes one run. Leave out --concurrency and --runs, and give one --prompt-tokens.")
    return AgentLoad(**given) if given else None


def key_from_environment() -> str | None:
    return os.environ.get("TANDEM_API_KEY") or os.environ.get("VLLM_API_KEY")


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    epilog = "Exit status: 0 passed, 1 a fault was found, 2 could not run."
    parser = argparse.ArgumentParser(f"tandem {command}", description=description, epilog=epilog)
    add = parser.add_argument
    add("--model", metavar="NAME", help="the served name (default: the first that the server lists)")
    add("--api-key", default=key_from_environment(), metavar="KEY", help="default: $TANDEM_API_KEY, else $VLLM_API_KEY")
    add(
        "--out", type=_path, default=Path("tandem-reports"), metavar="DIR", help="where the reports go (tandem-reports)"
    )
    return parser


def _add_protocol(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the benchmark's protocol").add_argument
    add(
        "--prompt-tokens",
        "--context",
        type=_list(_number(int, 1, 2**24)),
        metavar="N,N",
        help="prompt lengths to sweep (8063)",
    )
    add("--concurrency", type=_list(_number(int, 1, 1000)), metavar="N,N", help="numbers of streams to sweep (1)")
    add("--output-tokens", type=_number(int, 2), metavar="N", help="tokens to generate (589)")
    add("--runs", type=_number(int, 1), metavar="N", help="runs to take the median of (3)")
    add("--seed", type=int, metavar="N", help="(42)")
    add("--temperature", type=_number(float, 0, 2), metavar="T", help="(1.0)")
    add("--top-p", type=_number(float, 0, 1), metavar="P", help="(0.95)")
    add("--top-k", type=int, metavar="K", help="(20)")
    add("--effort", metavar="LEVEL", help="reasoning_effort (low)")


def _number(kind: Callable[[str], N], least: float, most: float = math.inf) -> Callable[[str], N]:
    def parse(text: str) -> N:
        wanted = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {wanted}")

    return parse


def _list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _check(name: str) -> str:
    if name not in CHECKS or name == "chat":
        raise argparse.ArgumentTypeError(f"{name!r} cannot be skipped; choose from {', '.join(list(CHECKS)[1:])}")
    return name


def _pause(text: str) -> float:
    try:
        return parse_span(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _span(text: str) -> float:
    if not (seconds := _pause(text)):
        raise argparse.ArgumentTypeError("the time must be more than 0")
    return seconds
