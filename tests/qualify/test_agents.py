import json
import statistics
from pathlib import Path

import pytest

from tandem.cli import qualify_commands as commands
from tandem.qualify.agents import OUTPUT_TOKENS, AgentLoad, AgentsResult, agents_document, default_system_tokens
from tandem.qualify.reports import formats
from tests.qualify.mock import Mock

SMALL = ["--agents", "3", "--turns", "4", "--prompt-tokens", "200", "--turn-tokens", "100", "--output-tokens", "20"]


def run(mock, folder, *flags):
    with mock.serving() as url:
        return commands.bench([url, "--out", str(folder), *flags])


def test_conversations_grow_and_are_reported_by_turn(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_API_KEY", "sesame")
    mock = Mock(key="sesame")
    assert run(mock, tmp_path, *SMALL) == 0
    chats = [body["messages"] for body in mock.bodies[1:]]
    assert sorted(map(len, chats)) == [2] * 3 + [4] * 3 + [6] * 3 + [8] * 3
    assert all(chat[:-2] in chats and chat[-2]["content"] for chat in chats if len(chat) > 2)
    assert (len({chat[0]["content"] for chat in chats}), len({chat[1]["content"] for chat in chats})) == (1, 3)
    turns = json.loads((tmp_path / "agents.json").read_text("utf-8"))["turns"]
    sums = {name: [sum(each[name] for each in turn) for turn in turns] for name in ("prompt_tokens", "cached_tokens")}
    assert sums["cached_tokens"] == [0, *sums["prompt_tokens"][:-1]]
    last_row = f"| 4 | {turns[3][0]['prompt_tokens']} | {sums['cached_tokens'][3] / sums['prompt_tokens'][3]:.0%} |"
    assert last_row in (tmp_path / "agents.md").read_text("utf-8")
    assert "| 3 | 67% |" in (tmp_path / "agents.md").read_text("utf-8")


def test_a_server_that_reports_no_hits_is_still_timed(tmp_path, capsys):
    assert run(Mock(plain=True, refuses=["ignore_eos"]), tmp_path, *SMALL) == 0
    printed = capsys.readouterr().out
    assert "reports no cached_tokens" in printed and "Hardware: not reported" in printed and "ignore_eos" in printed


def test_a_fault_in_a_later_turn_fails_the_run(tmp_path, capsys):
    assert run(Mock("wall", healthy=7), tmp_path, *SMALL) == 1
    assert "FAIL: wall" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--agents", "2"], "Lower --turns"), (["--turns", "2"], "need --agents"), ([*SMALL, "--runs", "2"], "one run")],
)
def test_a_load_that_cannot_run_says_why(tmp_path, capsys, flags, cause):
    assert run(Mock(), tmp_path, *flags) == 2
    assert cause in capsys.readouterr().err


def test_the_default_shape_has_a_median_context_of_49k_or_fits_the_server():
    load = AgentLoad(agents=1)
    system = default_system_tokens(load, OUTPUT_TOKENS, 262_144)
    prompts = [system + turn * load.turn_tokens + (turn - 1) * OUTPUT_TOKENS for turn in range(1, load.turns + 1)]
    assert statistics.median(prompts) == pytest.approx(49_000, rel=0.01)
    assert 1000 < default_system_tokens(load, OUTPUT_TOKENS, 32_768) < 32_768 - load.growth(OUTPUT_TOKENS)


def test_a_report_from_before_drafts_were_counted_still_opens():
    result = formats.load(Path(__file__).parent / "samples" / "agents.json", "agents", AgentsResult)
    assert (result.load.turn_tokens, result.protocol.output_tokens, result.drafts) == (2000, 200, None)
    assert agents_document(result).summary[0].startswith("PASS: 4 turns")
