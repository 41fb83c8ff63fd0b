"""What a grammar's mask costs inside a long string, as CPU time for each token.

    python -m benchmarks.masks FOLDER

FOLDER holds a tokenizer.json. The target for a strict tool's string, with Qwen3.8's vocabulary, is 0.3 ms.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from benchmarks.support.table import Table
from tandem.chat.conversation import Tool, ToolChoice
from tandem.chat.grammar.compiler import GrammarCompiler, OutputFormat
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.chat.grammar.matcher import Matcher, allows
from tandem.chat.tokenizer import Tokenizer
from tandem.checkpoint.source.choose import open_source

TEXT = (Path(__file__).parents[1] / "src/tandem/api/static/index.html").read_text(encoding="utf-8")[:6000]
STRINGS = {
    "any string": {},
    "`maxLength` 8,000": {"maxLength": 8000},
    "`minLength` 1": {"minLength": 1},
    "`pattern` `\\S`": {"pattern": "\\S"},
}


def milliseconds(
    compiler: GrammarCompiler, matcher: Matcher | None, before: list[int], within: list[int]
) -> list[float]:
    """To take one token and give the next mask, as the scheduler asks."""
    constraint = AnswerConstraint(compiler.control_ids, "closed", None, matcher)
    constraint.advance(before)
    times = []
    for token in within:
        start = time.thread_time()
        [mask] = constraint.masks([])
        constraint.advance([token])
        times.append(1000 * (time.thread_time() - start))
        assert allows(mask, token)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    tokenizer = Tokenizer(open_source(parser.parse_args().folder).tokenizer())
    compiler = GrammarCompiler(tokenizer, tokenizer.size, tokenizer.encode("<|im_end|>"))
    table = Table("Where", "Schema", "Tokens", "Mean ms", "Median ms", "99th percentile ms")
    for name, limits in STRINGS.items():
        schema = {"type": "object", "properties": {"text": {"type": "string"} | limits}, "required": ["text"]}
        in_call = compiler.compile(None, [Tool("save", None, schema, True)], ToolChoice(), "xml", False)
        in_json = compiler.compile(OutputFormat("json", schema, "format"), [], ToolChoice(), None, False)
        for where, matcher, opening, text in [
            ("A strict tool", in_call, "<tool_call>\n<function=save>\n<parameter=text>\n", TEXT),
            ("`response_format`", in_json, '{"text": "', json.dumps(TEXT, ensure_ascii=False)[1:-1]),
        ]:
            times = milliseconds(compiler, matcher, tokenizer.encode(opening), tokenizer.encode(text))
            figures = statistics.mean(times), statistics.median(times), statistics.quantiles(times, n=100)[-1]
            table.row(where, name, len(times), *(f"{figure:.3f}" for figure in figures))


if __name__ == "__main__":
    main()
