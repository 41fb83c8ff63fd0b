"""Lays out the report of `tandem quality`."""

from tandem.qualify.quality.figures import Change, Figures, QualityResult
from tandem.qualify.reports.document import Block, Document, Heading, Table
from tandem.qualify.reports.publish import server_blocks, setup_sentence

_SOURCES_NAMED = 5


def change_text(change: Change) -> str:
    return (
        f"perplexity {_percent(change)}, KL divergence {change.mean_kl:.2g}, "
        f"the same likeliest token at {change.same_likeliest:.1%} of positions"
    )


def quality_document(result: QualityResult) -> Document:
    overall, recorded = result.overall, result.recorded_server
    summary: list[Block] = [_verdict(overall), _text_sentence(result), f"This server. {setup_sentence(result.server)}"]
    details = server_blocks(result.server)
    columns = ["Tokens of context", "Positions", "Perplexity"]
    if recorded:
        summary.append(f"The record is of {recorded.identity.get('model')}. {setup_sentence(recorded)}")
        details += server_blocks(recorded, "The record's server")
        columns += ["In the record", "Change", "Mean KL", "KL, p99", "Same likeliest token"]
    rows = [_row(label, figures) for label, figures in ({"All": overall} | result.by_depth).items()]
    summary.append(Table(columns, rows))
    if result.worst:
        places = [
            [
                each.source,
                f"{each.depth:,}",
                f"{each.kl:.2g}",
                repr(each.text_before),
                each.recorded_choice,
                each.choice,
            ]
            for each in result.worst
        ]
        columns = ["File", "Context", "KL", "After the text", "The record expects", "This server expects"]
        summary += [Heading("The largest differences"), Table(columns, places)]
    return Document(f"Quality of {result.server.identity.get('model')}", summary, [*details, result.byline])


def _verdict(overall: Figures) -> str:
    change = overall.change
    if change is None:
        return (
            f"Recorded: perplexity {overall.perplexity:.4g}. Give this folder to --against to compare another server."
        )
    if change.mean_kl == 0 and change.perplexity_percent == 0:
        return "No difference: the log-probabilities are those of the record."
    return f"Against the record: {change_text(change)}."


def _text_sentence(result: QualityResult) -> str:
    names = ", ".join(result.sources[:_SOURCES_NAMED])
    if len(result.sources) > _SOURCES_NAMED:
        names += f" and {len(result.sources) - _SOURCES_NAMED} more"
    sentence = f"Scored {result.overall.tokens:,} tokens from the start of: {names}."
    if result.files_left_out:
        sentence += f" Files left out, because --tokens was reached: {result.files_left_out:,}."
    return sentence


def _percent(change: Change) -> str:
    error = "" if change.standard_error_percent is None else f" ± {change.standard_error_percent:.2f}"
    return f"{change.perplexity_percent:+.2f}{error}%"


def _row(label: str, figures: Figures) -> list[str]:
    row = [label, f"{figures.tokens:,}", f"{figures.perplexity:.4g}"]
    if change := figures.change:
        row += [f"{change.recorded_perplexity:.4g}", _percent(change), f"{change.mean_kl:.2g}", f"{change.p99_kl:.2g}"]
        row.append(f"{change.same_likeliest:.1%}")
    return row
