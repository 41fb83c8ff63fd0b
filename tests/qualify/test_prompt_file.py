import json

import pytest

from tandem.cli import qualify_commands as commands
from tandem.errors import TandemError
from tandem.qualify.client import Metrics
from tandem.qualify.drafts import draft_cells, drafts_between
from tandem.qualify.prompt_file import read_prompts
from tests.qualify.mock import Mock

TEXTS = ["Count from 1 to 30.", "[urgent] Tell me of the café.", "Tell me\u2028a story."]
REQUESTS = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\r\n\r\n".join(TEXTS),
        lines(REQUESTS),
        json.dumps(REQUESTS, indent=2),
        lines({"custom_id": "1", "body": request | {"model": "other", "stream": False}} for request in REQUESTS),
        lines({"prompt": text} for text in TEXTS),
    ],
    ids=["text", "lines", "array", "batch", "prompt"],
)
def test_every_way_to_save_the_prompts_gives_the_same_requests(tmp_path, text, encoding):
    (tmp_path / "prompts.txt").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "prompts.txt").requests == REQUESTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "holds no prompt"),
        (lines(REQUESTS) + '{"messages": [}', "line 4: not valid JSON"),
        (lines(REQUESTS) + '\n{"input": "Hi"}', 'line 5: a request needs "messages"'),
        ("My prompts\n" + lines(REQUESTS), "line 1: not valid JSON"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "prompts.txt").write_text(text, encoding="utf-8")
    with pytest.raises(TandemError, match=cause):
        read_prompts(tmp_path / "prompts.txt")


def test_bench_sends_every_prompt_in_each_run_and_stores_none(tmp_path, capsys):
    file, out, mock = tmp_path / "prompts.jsonl", tmp_path / "out", Mock()
    file.write_text(lines(request | {"max_tokens": 5} for request in REQUESTS), encoding="utf-8")
    with mock.serving() as url:
        assert (
            commands.bench([url, "--prompts", str(file), "--concurrency", "2", "--runs", "2", "--out", str(out)]) == 0
        )
        measured = mock.bodies[2:]
        assert commands.compare([str(out), url, "--out", str(tmp_path)]) == 2
        assert "had other prompts" in capsys.readouterr().err
        flags = ["--prompts", str(file), "--threshold", "10000", "--out", str(tmp_path)]
        assert commands.compare([str(out), url, *flags]) == 0
    assert sorted(body["messages"][0]["content"] for body in measured) == sorted([*TEXTS, TEXTS[0]] * 2)
    assert all(body["max_tokens"] == 589 and "ignore_eos" not in body for body in measured)
    assert not any("urgent" in path.read_text("utf-8") for path in out.iterdir())
    assert "| 67% |" in (out / "bench.md").read_text("utf-8")


def test_steps_without_drafts_count_in_tokens_a_step():
    def scrape(*counts):
        names = ("drafts", "draft_tokens", "accepted_tokens")
        return Metrics("".join(f"vllm:spec_decode_num_{n}_total {c}\n" for n, c in zip(names, counts, strict=True)))

    # 10 steps had 3 drafts each, of which 20 in all were accepted. Another 30 steps had none.
    assert draft_cells([drafts_between(scrape(5, 5, 5), scrape(15, 35, 25), 60)]) == ["1.5", "67%"]
    assert draft_cells([drafts_between(scrape(0, 0, 0), scrape(0, 0, 0), 60)]) == ["1", "no drafts"]
    assert draft_cells([drafts_between(Metrics(), Metrics(), 60)]) == ["n/a", "n/a"]
