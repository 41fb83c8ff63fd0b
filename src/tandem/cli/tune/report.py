"""Lays out the ranked table of `tandem tune`."""

from tandem.cli.tune.setups import is_lossy, label
from tandem.cli.tune.traffic import ROUNDS, Traffic
from tandem.cli.tune.trials import Trial, answers_needed, best, ranked, tied
from tandem.qualify import drafts
from tandem.qualify.quality.report import change_text
from tandem.qualify.reports.document import Block, Document, Table
from tandem.qualify.reports.publish import Result, number


class TuneResult(Result):
    """The report of `tandem tune`. The trials are in the order in which they were tried."""

    model: str
    cards: list[str]
    traffic: Traffic | None
    trials: list[Trial]
    finished: bool


def tune_document(result: TuneResult) -> Document:
    order, chosen = ranked(result.trials), best(result.trials)
    summary: list[Block] = [_verdict(chosen, order)]
    if not result.finished:
        summary.append("Some set-ups are still untried. Run the same command again to go on.")
    if order and result.traffic:
        summary.append(f"On {', '.join(result.cards)}. {_traffic_sentence(result.traffic)}")
        columns = [
            "Rank",
            "Set-up",
            "Output, tok/s in all",
            "Against the fastest",
            "Rounds",
            *drafts.COLUMNS,
            "Context",
        ]
        summary.append(Table(columns, [_row(trial, order) for trial in order]))
        if answers_needed(result.trials) == 0:
            summary.append("The model knows none of the known answers, so replies were checked only for faults.")
    if lossy := [[label(trial.setup), change_text(trial.quality)] for trial in order if trial.quality]:
        summary.append(Table(["Lossy set-up", "Quality against the first lossless set-up"], lossy))
    if others := [trial for trial in result.trials if trial not in order]:
        summary.append(Table(["Set-up", "Left out", "Reason"], [_reason(trial, result.trials) for trial in others]))
    return Document(f"Tuning of {result.model}", summary, [result.byline])


def _verdict(chosen: Trial | None, order: list[Trial]) -> str:
    if chosen is None:
        return "FAIL: no set-up was measured, so no config was written."
    verdict = f"Chosen: {label(chosen.setup)}, at {number(chosen.rate)} tok/s."
    if ties := [label(trial.setup) for trial in order if trial is not chosen and tied(trial, chosen)]:
        verdict += f" It is a tie with: {'; '.join(ties)}."
    if is_lossy(chosen.setup):
        verdict += " The chosen set-up is lossy. Run the command without --lossy to write the best lossless one."
    return verdict


def _traffic_sentence(traffic: Traffic) -> str:
    if traffic.own_prompts:
        return (
            f"A round sends {traffic.own_prompts} of your prompts, {traffic.agents} at a time, "
            f"for up to {traffic.output_tokens} tokens each."
        )
    return (
        f"A round is one turn of: tandem bench URL --agents {traffic.agents} --turns {ROUNDS} --prompt-tokens "
        f"{traffic.system_tokens} --turn-tokens {traffic.turn_tokens} --output-tokens {traffic.output_tokens}"
    )


def _row(trial: Trial, order: list[Trial]) -> list[str]:
    fastest = order[0]
    ties_for_first = [each for each in order if tied(each, fastest)]
    rank = "1 (tie)" if len(ties_for_first) > 1 and trial in ties_for_first else str(order.index(trial) + 1)
    rate = number(trial.rate)
    if len(trial.rounds) > 1:
        rate += f" ± {number(trial.standard_error)}"
    return [
        rank,
        label(trial.setup),
        rate,
        f"{trial.rate / fastest.rate - 1:+.1%}",
        str(len(trial.rounds)),
        *drafts.draft_cells(each.drafts for each in trial.rounds),
        f"{trial.max_context:,}" if trial.max_context else "n/a",
    ]


def _reason(trial: Trial, trials: list[Trial]) -> list[str]:
    if trial.detail:
        return [label(trial.setup), trial.state, trial.detail]
    detail = f"It got {trial.known_answers} known answers right, and another set-up got {answers_needed(trials)}."
    return [label(trial.setup), "failed", detail]
