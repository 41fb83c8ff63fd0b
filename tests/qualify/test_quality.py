import json
import math

import pytest

from tandem.cli import qualify_commands as commands
from tandem.qualify.quality.figures import kl_divergence
from tandem.qualify.quality.record import RECORD_NAME
from tests.qualify.mock import BOS, Scorer


def quality(mock, out, *flags):
    with mock.serving() as url:
        return commands.quality([url, "--out", str(out), *map(str, flags)])


def read(path):
    return json.loads(path.read_text("utf-8"))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    assert quality(Scorer(), folder, "--tokens", 2048, "--context", 512) == 0
    return folder


def test_a_server_does_not_differ_from_its_own_record(recorded, tmp_path, capsys):
    assert read(recorded / "quality.json")["overall"] == {
        "tokens": 2044,
        "perplexity": pytest.approx(4),
        "change": None,
    }
    mock = Scorer()
    assert quality(mock, tmp_path, "--against", recorded) == 0
    assert "No difference" in capsys.readouterr().out
    assert [(body["prompt"][0], len(body["prompt"])) for body in mock.bodies] == [(BOS, 513)] * 4
    assert read(tmp_path / "quality.json")["worst"] == []


def test_a_difference_is_measured_and_placed_by_depth(recorded, tmp_path):
    assert quality(Scorer(worse_from=256), tmp_path, "--against", recorded) == 0
    report = read(tmp_path / "quality.json")
    shallow, deep = report["by_depth"]["1 to 255"]["change"], report["by_depth"]["256 to 511"]["change"]
    assert (shallow["mean_kl"], shallow["same_likeliest"], deep["same_likeliest"]) == (0, 1, 0)
    assert deep["perplexity_percent"] == pytest.approx(100, abs=1e-3)
    assert deep["mean_kl"] == pytest.approx(0.5 * math.log(2), abs=1e-5)
    assert report["overall"]["change"]["same_likeliest"] == 255 / 511
    worst, source = report["worst"][0], read(recorded / RECORD_NAME)["corpus"]["sources"][0]
    assert (worst["source"], worst["depth"], worst["text_before"]) == (source["name"], 256, source["text"][244:256])


def test_tokens_that_only_one_side_lists_count_as_the_rest():
    recorded, other = {1: math.log(0.5), 2: math.log(0.3)}, {1: math.log(0.25), 3: math.log(0.7)}
    assert kl_divergence(recorded, other) == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(0.5 / 0.75))


def test_files_share_the_tokens_and_folders_give_only_their_visible_text(tmp_path):
    project = tmp_path / "project"
    (project / "src").mkdir(parents=True)
    (project / ".env").write_text("KEY=sesame")
    (project / "logo.png").write_bytes(b"\x89PNG\0\xff")
    (project / "src" / "long.py").write_text("x = 1\n" * 2000)
    (tmp_path / "notes.txt").write_bytes("é\r\nb".encode("utf-16"))
    assert quality(Scorer(), tmp_path / "out", "--files", project, tmp_path / "notes.txt", "--tokens", 3000) == 0
    sources = read(tmp_path / "out" / RECORD_NAME)["corpus"]["sources"]
    assert [(each["name"], len(each["tokens"])) for each in sources] == [("notes.txt", 3), ("src/long.py", 2997)]
    assert sources[0]["text"] == "é\nb"


def test_a_record_is_never_replaced(tmp_path, capsys):
    assert quality(Scorer(), tmp_path, "--tokens", 100) == 0
    record = (tmp_path / RECORD_NAME).read_bytes()
    assert quality(Scorer(worse_from=0), tmp_path) == 2
    assert "already holds a record" in capsys.readouterr().err
    assert quality(Scorer(worse_from=0), tmp_path, "--against", tmp_path) == 0
    assert (tmp_path / RECORD_NAME).read_bytes() == record


@pytest.mark.parametrize(
    ("server", "change", "cause"),
    [
        ({"shift": 1}, {}, "tokenizer is not that of the record"),
        ({"lacks": "/tokenize"}, {}, "needs vLLM's POST /tokenize"),
        ({"lacks": "prompt_logprobs"}, {}, "needs vLLM's prompt_logprobs"),
        ({}, {"version": 99}, "Upgrade Tandem"),
        ({}, {"positions": []}, "is damaged"),
    ],
)
def test_a_comparison_that_cannot_be_made_says_why(recorded, tmp_path, capsys, server, change, cause):
    (tmp_path / RECORD_NAME).write_text(json.dumps(read(recorded / RECORD_NAME) | change))
    assert quality(Scorer(**server), tmp_path / "out", "--against", tmp_path) == 2
    assert cause in capsys.readouterr().err
