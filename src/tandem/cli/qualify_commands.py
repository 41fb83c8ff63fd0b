"""Runs tandem bench, compare, quality, soak and qualify.

Each command returns 0 for a pass, 1 for a fault found, and 2 if it could not run.
"""

import argparse
import asyncio
import contextlib
import functools
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from rich.console import Console

from tandem.cli.flags import qualify as qualify_flags
from tandem.errors import TandemError
from tandem.qualify import qualification
from tandem.qualify.agents import OUTPUT_TOKENS, AgentLoad, agents_document, default_system_tokens, measure_agents
from tandem.qualify.bench import BenchResult, Protocol, measure
from tandem.qualify.bench_report import bench_document
from tandem.qualify.client import Endpoint
from tandem.qualify.compare import compare as compare_runs
from tandem.qualify.compare import compare_document, in_doubt
from tandem.qualify.quality.figures import summarise
from tandem.qualify.quality.record import RECORD_NAME, load_record, record_again, record_texts, save_record
from tandem.qualify.quality.report import quality_document
from tandem.qualify.quality.texts import default_texts, read_texts
from tandem.qualify.reports import formats
from tandem.qualify.reports.document import Document, printable, show
from tandem.qualify.reports.publish import R, publish
from tandem.qualify.server import describe
from tandem.qualify.session import QualifyPlan
from tandem.qualify.soak.log import LOG_NAME
from tandem.qualify.soak.report import soak_document, soak_result
from tandem.qualify.soak.run import Soak, SoakPlan

PASSED, FAULT_FOUND, COULD_NOT_RUN = 0, 1, 2
_EXIT_STATUS = {"PASS": PASSED, "FAIL": FAULT_FOUND, "UNFINISHED": COULD_NOT_RUN, "NOT RUN": COULD_NOT_RUN}


def bench(argv: list[str]) -> int:
    return _run(qualify_flags.bench_parser().parse_args(argv), _bench)


def compare(argv: list[str]) -> int:
    return _run(qualify_flags.compare_parser().parse_args(argv), _compare)


def quality(argv: list[str]) -> int:
    return _run(qualify_flags.quality_parser().parse_args(argv), _quality)


def soak(argv: list[str]) -> int:
    return _run(qualify_flags.soak_parser().parse_args(argv), _soak)


def qualify(argv: list[str]) -> int:
    return _run(qualify_flags.qualify_parser().parse_args(argv), _qualify)


async def _bench(args: argparse.Namespace) -> int:
    own = qualify_flags.prompts_from(args)
    if load := qualify_flags.agent_load_from(args):
        return await _bench_agents(args, load)
    async with Endpoint(args.url, args.model, args.api_key).connected() as endpoint:
        formats.make_folder(args.out)
        (result,) = await measure([endpoint], qualify_flags.protocol_from(args, Protocol(), own), say, own=own)
    _report(args, "bench", result, bench_document)
    return FAULT_FOUND if result.problems else PASSED


async def _bench_agents(args: argparse.Namespace, load: AgentLoad) -> int:
    async with Endpoint(args.url, args.model, args.api_key).connected() as endpoint:
        formats.make_folder(args.out)
        context = (await describe(endpoint)).max_context
        system_tokens = default_system_tokens(load, args.output_tokens or OUTPUT_TOKENS, context)
        protocol = qualify_flags.protocol_from(args, Protocol([system_tokens], output_tokens=OUTPUT_TOKENS, runs=1))
        result = await measure_agents(endpoint, load, protocol, say)
    _report(args, "agents", result, agents_document)
    return FAULT_FOUND if result.faults else PASSED


async def _compare(args: argparse.Namespace) -> int:
    sides = [(args.a, args.model, args.api_key), (args.b, args.model_b or args.model, args.api_key_b or args.api_key)]
    saved = {source: _saved_run(Path(source).expanduser()) for source, _, _ in sides if "://" not in source}
    own = qualify_flags.prompts_from(args)
    base = next((run.protocol for run in saved.values()), Protocol())
    needs_measuring = any(source not in saved for source, _, _ in sides)
    if saved and needs_measuring and base.prompts_hash != (own.digest if own else None):
        raise TandemError("The saved run had other prompts. Give the --prompts file that it had, if it had one.")
    protocol = qualify_flags.protocol_from(args, base, own)
    async with contextlib.AsyncExitStack() as stack:
        live = [await stack.enter_async_context(Endpoint(*side).connected()) for side in sides if side[0] not in saved]
        formats.make_folder(args.out)
        doubt = None if saved or args.runs else functools.partial(in_doubt, threshold_percent=args.threshold)
        measured = iter(await measure(live, protocol, say, in_doubt=doubt, own=own))
    a, b = (saved[source] if source in saved else next(measured) for source, _, _ in sides)
    result = compare_runs(a, b, args.threshold)
    _report(args, "compare", result, compare_document)
    return _EXIT_STATUS[result.verdict]


def _saved_run(path: Path) -> BenchResult:
    if not path.exists():
        raise TandemError(f"{path} is neither a saved run nor a URL. A URL begins with http:// or https://.")
    if path.is_dir():
        path = next(filter(Path.exists, (path / "bench.json", path / "qualify.json")), path / "bench.json")
    if not formats.holds(path, "qualify"):
        return formats.load(path, "bench", BenchResult)
    if speed := formats.load(path, "qualify", qualification.Qualification).speed:
        return speed
    raise TandemError(f"{path} holds no benchmark, since its speed check did not run. Run tandem bench on that server.")


async def _quality(args: argparse.Namespace) -> int:
    if args.against and (args.files or args.tokens or args.context):
        raise TandemError("--against scores the record's own text again. Leave out --files, --tokens and --context.")
    earlier = load_record(args.against) if args.against else None
    texts = read_texts(args.files) if args.files else default_texts()
    # A record is never replaced, because its server may be gone. A comparison may put its report beside the record.
    beside_record = (args.out / RECORD_NAME).exists()
    if beside_record and not (args.against and args.out.samefile(args.against)):
        raise TandemError(f"{args.out} already holds a record. Choose another --out, or compare with it by --against.")
    async with Endpoint(args.url, args.model, args.api_key).connected() as endpoint:
        formats.make_folder(args.out)
        if earlier:
            record = await record_again(endpoint, earlier, say)
        else:
            tokens, context = args.tokens or qualify_flags.QUALITY_TOKENS, args.context or qualify_flags.QUALITY_CONTEXT
            record = await record_texts(endpoint, texts, tokens, context, say)
    if not beside_record:
        save_record(args.out, record)
    _report(args, "quality", summarise(record, earlier), quality_document)
    return PASSED


async def _soak(args: argparse.Namespace) -> int:
    plan = SoakPlan(
        duration=args.duration,
        out=args.out,
        streams=args.streams if args.streams is not None else SoakPlan.streams if args.proxy is None else 1,
        pause=args.pause,
        max_context=args.max_context,
        probe_interval=args.probe_interval,
        stall_timeout=args.stall_timeout,
        give_up_after=args.give_up_after,
        max_incidents=args.max_incidents,
        proxy_port=args.proxy,
        store_text=args.store_text,
    )
    async with Endpoint(args.url, args.model, args.api_key).connected() as endpoint:
        run = Soak(endpoint, plan, say)
        task = asyncio.create_task(run.run())
        with contextlib.suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            if not run.began:
                raise TandemError("Interrupted before the soak began.") from None
    result = soak_result(run.log, run.facts, run.incidents)
    _report(args, "soak", result, soak_document)
    return _EXIT_STATUS[result.verdict]


async def _qualify(args: argparse.Namespace) -> int:
    if args.soak and not (args.soak / LOG_NAME).exists():
        raise TandemError(f"{args.soak} holds no {LOG_NAME}. Give --soak the --out folder of tandem soak.")
    plan = QualifyPlan(
        args.out,
        args.soak or args.out,
        args.streams,
        args.max_context,
        args.require_recall,
        args.stall_timeout,
        tuple(args.skip),
    )
    async with contextlib.AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(Endpoint(args.url, args.model, args.api_key).connected())
        reference = None
        if args.reference:
            reference = Endpoint(
                args.reference, args.reference_model or args.model, args.reference_api_key or args.api_key
            )
            await stack.enter_async_context(reference.connected())
        formats.make_folder(args.out)
        protocol = qualify_flags.protocol_from(args, Protocol())
        result = await qualification.qualify(endpoint, reference, plan, protocol, say)
    _report(args, "qualify", result, qualification.qualification_document)
    return _EXIT_STATUS[result.verdict]


def _run(args: argparse.Namespace, command: Callable[[argparse.Namespace], Coroutine[Any, Any, int]]) -> int:
    try:
        return asyncio.run(command(args))
    except KeyboardInterrupt:
        say("Interrupted.")
    except (TandemError, OSError, ExceptionGroup) as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        if not isinstance(cause, TandemError | OSError):
            raise
        print(f"error: {printable(str(cause))}", file=sys.stderr)
    return COULD_NOT_RUN


def _report(args: argparse.Namespace, kind: str, result: R, layout: Callable[[R], Document]) -> None:
    secrets = [value for name, value in vars(args).items() if "api_key" in name and value]
    show_report(publish(args.out, kind, result, layout, secrets))
    print(f"Reports: {args.out / kind}.json, .md and .html")


def show_report(document: Document) -> None:
    show(document, Console(width=None if sys.stdout.isatty() else 160))


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # A week's soak outlives its terminal.
        print(time.strftime("%H:%M:%S"), printable(text), file=sys.stderr, flush=True)
