"""Runs every check against one server. A check that could not be made is never a pass."""

from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from tandem.errors import TandemError
from tandem.qualify import engine_checks, feature_checks
from tandem.qualify.bench import DECODE, PREFILL, BenchResult, Protocol, measure
from tandem.qualify.bench_report import median, speed_blocks, speed_details
from tandem.qualify.client import Endpoint
from tandem.qualify.judge import Judge
from tandem.qualify.reports.document import Block, Document, Heading, Table
from tandem.qualify.reports.plot import Plot
from tandem.qualify.reports.publish import Result, number, server_blocks, setup_sentence
from tandem.qualify.server import ServerFacts, describe, differences
from tandem.qualify.session import Acceptance, CheckEnded, Outcome, QualifyPlan, Session, Status
from tandem.qualify.soak.log import SoakLog, save_incident
from tandem.qualify.soak.report import NO_EVIDENCE, SoakSummary, soak_blocks, summarise

STALL_SECONDS = 20.0
CHECKS = {
    "chat": "Known answers, chat",
    "raw": "Known answers, raw",
    "short": "Prompts of 1 to 20 tokens",
    "recall": "Long-context recall",
    "tails": "Awkward chunk tails",
    "streams": "Concurrent streams",
    "seed": "Same seed, same hash",
    "cache": "Cache hit equals miss",
    "reasoning": "Reasoning",
    "tools": "Tools",
    "json": "JSON",
    "vision": "Vision",
    "mtp": "MTP acceptance",
    "reference": "Agreement with a reference",
    "speed": "Speed",
    "again": "Known answers at the end",
    "soak": "Soak",
}


class Row(msgspec.Struct):
    """The outcome of one check, as a row of the report."""

    check: str
    title: str
    status: Status
    detail: str


class Qualification(Result):
    """The report of `tandem qualify`."""

    server: ServerFacts
    verdict: Literal["PASS", "FAIL"] = "PASS"
    rows: list[Row] = msgspec.field(default_factory=list)
    incidents: list[str] = msgspec.field(default_factory=list)
    acceptance: list[Acceptance] = msgspec.field(default_factory=list)
    speed: BenchResult | None = None
    soak: SoakSummary | None = None
    caveat: str | None = NO_EVIDENCE
    """Why this report is no evidence of stability."""


async def qualify(
    endpoint: Endpoint, reference: Endpoint | None, plan: QualifyPlan, protocol: Protocol, say: Callable[[str], None]
) -> Qualification:
    log = SoakLog(plan.soak)
    result = Qualification(await describe(endpoint))
    judge = Judge(endpoint, STALL_SECONDS, plan.streams, plan.stall_timeout)
    await judge.warm_up()
    session = Session(judge, result.server, plan, reference)
    checks: dict[str, Callable[[Session], Awaitable[Outcome]]] = {
        "chat": engine_checks.known_chat,
        "raw": engine_checks.known_raw,
        "short": engine_checks.short_prompts,
        "recall": engine_checks.long_context,
        "tails": engine_checks.chunk_tails,
        "streams": engine_checks.streams,
        "seed": engine_checks.same_seed,
        "cache": engine_checks.cache,
        "reasoning": feature_checks.reasoning,
        "tools": feature_checks.tools,
        "json": feature_checks.json_output,
        "vision": feature_checks.vision,
        "mtp": engine_checks.acceptance,
        "reference": engine_checks.reference,
        "speed": lambda session: _speed(session, protocol, result),
        "again": engine_checks.known_again,
    }
    for index, (name, title) in enumerate(CHECKS.items(), 1):
        outcome: Outcome
        if name in plan.skip:
            outcome = "NOT RUN", "skipped with --skip"
        elif name == "soak":
            outcome = _soak(log, result)
        elif sum(fault.kind in ("stall", "unreachable") for fault, _, _ in session.faults) >= 2:
            outcome = "NOT RUN", "the server had stopped answering"
        else:
            try:
                outcome = await checks[name](session)
            except CheckEnded as ended:
                outcome = ended.outcome
        result.rows.append(Row(name, title, *outcome))
        say(f"[{index}/{len(CHECKS)}] {title}: {outcome[0]}" + (f" ({outcome[1]})" if outcome[0] == "FAIL" else ""))
    earlier = len(list(plan.out.glob("incidents/*.request.json")))
    result.incidents = [
        save_incident(plan.out, n, *found, prefix="qualify-") for n, found in enumerate(session.faults, earlier + 1)
    ]
    result.acceptance = session.acceptance
    result.verdict = "FAIL" if any(row.status == "FAIL" for row in result.rows) else "PASS"
    return result


async def _speed(session: Session, protocol: Protocol, result: Qualification) -> Outcome:
    if session.faults:
        return "NOT RUN", "the speed of faulty output means nothing"
    try:
        (result.speed,) = await measure([session.endpoint], protocol, lambda _: None, session.judge.stall)
    except TandemError as error:
        return "NOT RUN", str(error)
    if result.speed.faults:
        return "FAIL", "; ".join(result.speed.faults)
    if result.speed.problems:
        return "NOT RUN", "; ".join(result.speed.problems)
    point = result.speed.points[0]
    if median(point, DECODE) is None:
        return "NOT RUN", "the server reports no usage or does not stream, so there is no decode rate"
    detail = (
        f"prefill {number(median(point, PREFILL))} tok/s, decode {number(median(point, DECODE))} tok/s at {point.label}"
    )
    unverified = sum(condition.state == "unverifiable" for condition in result.speed.conditions)
    return "PASS", detail + (f"; {unverified} of its conditions could not be verified" if unverified else "")


def _soak(log: SoakLog, result: Qualification) -> Outcome:
    if not log.counts:
        return "NOT RUN", "no soak was found; run tandem soak, then pass its folder with --soak"
    if changed := differences(log.count.identity, result.server.identity):
        return "NOT RUN", f"the soak was of another server (it differs in {', '.join(changed)})"
    soak = result.soak = summarise(log)
    result.caveat = soak.caveat
    if soak.faults:
        return "FAIL", soak.sentence
    return ("PASS", soak.sentence) if soak.finished else ("NOT RUN", f"unfinished: {soak.sentence}")


def qualification_document(result: Qualification) -> Document:
    passed, failed, unrun = (sum(row.status == s for row in result.rows) for s in ("PASS", "FAIL", "NOT RUN"))
    summary: list[Block] = [
        f"{'Faults found' if failed else 'No fault found'}: {passed} passed, {failed} failed, {unrun} not run.",
        setup_sentence(result.server),
        Table(["Check", "Result", "Evidence or reason"], [[row.title, row.status, row.detail] for row in result.rows]),
    ]
    if result.caveat:
        summary.append(result.caveat)
    if result.incidents:
        summary.append(f"Requests that replay the faults: {', '.join(result.incidents)}.")
    details = _acceptance_blocks(result.acceptance)
    if result.speed:
        details += [Heading("Speed"), *speed_blocks(result.speed), *speed_details(result.speed)]
    if result.soak:
        details += soak_blocks(result.soak)
    details += [*server_blocks(result.server), result.byline]
    return Document(f"Qualification of {result.server.identity.get('model')}", summary, details)


def _acceptance_blocks(studies: list[Acceptance]) -> list[Block]:
    if not studies:
        return []
    depth = max((at for s in studies for at, share in enumerate(s.by_position, 1) if share), default=0)
    shares = {study.text: [100 * share for share in study.by_position[:depth]] for study in studies}
    rows = [
        [
            study.text,
            f"{study.accepted} of {study.drafted}",
            f"{1 + study.accepted / study.steps:.2f}",
            " / ".join(f"{share:.0f}" for share in shares[study.text]),
        ]
        for study in studies
    ]
    return [
        Heading("MTP acceptance"),
        Table(["Text", "Drafts accepted", "Tokens a step", "% of steps, by position"], rows),
        Plot("Accepted, % of steps", "position", {text: list(enumerate(s, 1)) for text, s in shares.items()}),
    ]
