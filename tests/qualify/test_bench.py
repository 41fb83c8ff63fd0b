import asyncio
import json

import pytest

from tandem.cli import qualify_commands as commands
from tandem.qualify.bench import DECODE, FIRST_TOKEN, PREFILL, Protocol, measure
from tandem.qualify.bench_report import median
from tandem.qualify.client import Endpoint
from tandem.qualify.compare import in_doubt
from tandem.qualify.reports import formats
from tests.qualify.mock import Mock

SMALL = ["--prompt-tokens", "200", "--output-tokens", "40"]


class Clock:
    """Moves only when a mock works."""

    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def timed(*paces, protocol=None, edit=None, **options):
    clock = Clock()
    mocks = [Mock(sleep=clock.sleep, pace=pace) for pace in paces]
    for mock in mocks:
        mock.edit = edit and (lambda prompt, text, body, mock=mock: edit(mock, mocks, text))
    endpoints = [Endpoint("http://127.0.0.1/v1", clock=clock, transport=mock.transport()) for mock in mocks]
    return mocks, asyncio.run(
        measure(endpoints, protocol or Protocol([200], output_tokens=40), lambda _: None, **options)
    )


def compare_saved(folder, a, b, *flags):
    formats.save(folder / "a.json", "bench", a)
    formats.save(folder / "b.json", "bench", b)
    return commands.compare([str(folder / "a.json"), str(folder / "b.json"), "--out", str(folder), *flags])


def findings(folder):
    return {row["figure"]: row for row in json.loads((folder / "compare.json").read_text("utf-8"))["differences"]}


def bench(mock, folder, *flags):
    with mock.serving() as url:
        return commands.bench([url, "--out", str(folder), *SMALL, *flags])


def test_the_default_protocol_counts_tokens_by_usage_and_verifies_its_conditions():
    (mock,), (result,) = timed(0.1, protocol=Protocol())
    (point,) = result.points
    assert len(point.runs) == 3 and {s.completion_tokens for s in point.samples} == {589}
    assert median(point, DECODE) == pytest.approx(40)  # Four tokens in each event, an event every 0.1 s.
    assert median(point, FIRST_TOKEN) == pytest.approx(2)
    assert median(point, PREFILL) == pytest.approx(point.samples[0].prompt_tokens / 2)
    assert [condition.state for condition in result.conditions] == ["verified"] * 4
    assert len({body["cache_salt"] for body in mock.bodies}) == 4
    assert mock.bodies[-1].items() >= {"seed": 42, "temperature": 1.0, "top_p": 0.95, "reasoning_effort": "low"}.items()
    assert point.prompt_hash == "ffc4a56c1de76c0f"  # Other bytes would make every saved run incomparable.


def test_sweeps_measure_every_length_at_every_concurrency(tmp_path):
    assert bench(Mock(pace=0.02), tmp_path, "--prompt-tokens", "100,300", "--concurrency", "1,3", "--runs", "1") == 0
    points = json.loads((tmp_path / "bench.json").read_text("utf-8"))["points"]
    sizes = [(point["prompt_tokens"], len(point["runs"][0]["samples"])) for point in points]
    assert sizes == [(100, 1), (100, 3), (300, 1), (300, 3)]
    assert (tmp_path / "bench.html").read_text("utf-8").count("<svg") == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"ignores_salt": True}, "cached_tokens is"),
        ({"others_running": 1}, "1 more running"),
        ({"rot": "wall"}, "wall"),
        ({"rot": "cut stream"}, "cut stream"),
    ],
)
def test_a_broken_condition_fails_the_benchmark(change, named, tmp_path, capsys):
    mock = Mock()
    vars(mock).update(change)
    assert bench(mock, tmp_path, "--runs", "1") == 1
    assert named in capsys.readouterr().out.splitlines()[0]


def test_another_clients_finished_request_is_noticed():
    def edit(mock, mocks, text):
        mock.finished += 1
        return text

    _, (result,) = timed(0.1, edit=edit)
    assert result.problems == ["'Only these requests finished' did not hold: the count rose by 2 for 1 sent"]


def test_a_server_with_no_metrics_and_a_strict_schema_is_measured_and_marked(tmp_path):
    assert bench(Mock(plain=True, refuses=["cache_salt", "top_k"]), tmp_path) == 0
    report = (tmp_path / "bench.md").read_text("utf-8")
    assert report.count("unverifiable") == 3 and "left out: cache_salt, top_k" in report


def test_a_server_compared_with_itself_shows_no_difference(tmp_path, capsys):
    assert compare_saved(tmp_path, *timed(0.1, 0.1)[1]) == 0
    assert {row["finding"] for row in findings(tmp_path).values()} == {"no difference"}
    assert "hashes agree" in capsys.readouterr().out


def test_a_planted_ten_percent_slowdown_is_found(tmp_path):
    _, (a, b) = timed(0.1, 0.1 / 0.9)
    assert compare_saved(tmp_path, a, b) == 1
    assert {row["finding"] for row in findings(tmp_path).values()} == {"B is slower"}
    assert findings(tmp_path)[DECODE]["change_percent"] == pytest.approx(-10)
    assert compare_saved(tmp_path, b, a) == 0
    assert findings(tmp_path)[DECODE]["finding"] == "B is faster"


def test_medians_that_are_apart_get_more_runs_and_one_slow_run_hides_nothing(tmp_path):
    def edit(mock, mocks, text):
        mock.pace = 0.2 if len(mock.bodies) == 3 else (0.1, 0.11)[mocks.index(mock)]
        return text

    def doubt(a, b):
        return in_doubt(a, b, 3)

    assert [len(side.points[0].runs) for side in timed(0.1, 0.1, in_doubt=doubt)[1]] == [3, 3]
    _, (a, b) = timed(0.1, 0.11, edit=edit, in_doubt=doubt)
    assert len(a.points[0].runs) == 7 and compare_saved(tmp_path, a, b) == 1


def test_a_single_run_is_not_judged(tmp_path):
    assert compare_saved(tmp_path, *timed(0.1, 0.2, protocol=Protocol([200], output_tokens=40, runs=1))[1]) == 2


def test_a_difference_within_the_spread_is_none(tmp_path):
    def edit(mock, mocks, text):
        mock.pace *= 1.2 if len(mock.bodies) % 2 else 1 / 1.2
        return text

    assert compare_saved(tmp_path, *timed(0.1, 0.11, edit=edit)[1]) == 0
    assert findings(tmp_path)[DECODE]["spread_percent"] > 10


def test_servers_take_turns_and_other_text_is_reported(tmp_path, capsys):
    order = []

    def edit(mock, mocks, text):
        order.append("AB"[mocks.index(mock)])
        return order[-1] + text

    assert compare_saved(tmp_path, *timed(0.1, 0.1, edit=edit)[1]) == 0
    assert "".join(order) == "AB" + "ABBAAB" and "hashes differ" in capsys.readouterr().out


def test_unmatched_runs_are_refused_with_what_differs(tmp_path, capsys):
    _, (a,) = timed(0.1)
    _, (b,) = timed(0.1, protocol=Protocol([200], output_tokens=40, seed=7))
    assert compare_saved(tmp_path, a, b) == 2
    assert "seed is 42 in A and 7 in B" in capsys.readouterr().err
    _, (short,) = timed(0.1, edit=lambda mock, mocks, text: text[:50])
    assert compare_saved(tmp_path, a, short) == 2
    assert "completion_tokens" in capsys.readouterr().err


def test_a_url_is_measured_as_the_saved_run_was(tmp_path):
    mock = Mock()
    assert bench(mock, tmp_path, "--seed", "5") == 0
    with Mock().serving() as url:
        assert commands.compare([str(tmp_path), url, "--out", str(tmp_path), "--threshold", "1e9"]) == 0
        assert commands.compare([url, url, "--out", str(tmp_path / "live"), "--threshold", "1e9", *SMALL]) == 0
    assert json.loads((tmp_path / "compare.json").read_text("utf-8"))["b"]["protocol"]["seed"] == 5
