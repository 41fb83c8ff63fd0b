import itertools
import json
import re

import pytest

from tandem.cli import qualify_commands as commands
from tandem.qualify.qualification import CHECKS
from tandem.qualify.soak.log import SoakLog, Start
from tests.qualify.mock import ROTS, Mock, tokens_of

SMALL = ["--prompt-tokens", "200", "--output-tokens", "40", "--runs", "1"]


def qualify(url, out, *flags, only=None):
    skip = ["--skip", ",".join(name for name in CHECKS if name not in ("chat", *only))] if only else []
    code = commands.qualify([url, "--out", str(out), *SMALL, *skip, *flags])
    return code, {row["check"]: row for row in json.loads((out / "qualify.json").read_text("utf-8"))["rows"]}


def having(rows, status):
    return {name for name, row in rows.items() if row["status"] == status}


def test_a_sound_server_passes_all_that_was_run_and_nothing_else(tmp_path, capsys):
    def edit(prompt, text, body):
        mock.pace = 0.05 if body.get("ignore_eos") else 0  # A rate needs events that arrive apart.
        return text

    mock = Mock(edit=edit)
    with mock.serving() as url:
        code, rows = qualify(url, tmp_path)
    assert (code, having(rows, "FAIL"), having(rows, "NOT RUN")) == (0, set(), {"reference", "soak"})
    assert "no evidence of stability" in capsys.readouterr().out
    study = json.loads((tmp_path / "qualify.json").read_text("utf-8"))["acceptance"]
    assert len(study) == 4 and study[0]["by_position"] == [0.9, 0.7, 0.4]


def test_what_a_server_lacks_is_not_run(tmp_path):
    with Mock(plain=True, refuses=["seed"]).serving() as url:
        code, rows = qualify(url, tmp_path)
    assert code == 0
    assert having(rows, "NOT RUN") >= {"raw", "short", "seed", "cache", "reasoning", "tools", "json", "mtp"}


@pytest.mark.parametrize("rot", ROTS)
def test_each_rot_after_a_healthy_start_is_named(rot, tmp_path):
    with Mock(rot, healthy=20).serving() as url:
        code, rows = qualify(url, tmp_path, *["--stall-timeout", "1s"] * (rot == "stall"))
    assert code == 1 and any(rows[name]["detail"].startswith(rot) for name in having(rows, "FAIL"))
    assert rows["speed"]["status"] == "NOT RUN" and list(tmp_path.glob("incidents/*.request.json"))


def second_time(matches):
    calls = itertools.count()
    return lambda prompt, body: matches(prompt) and next(calls) == 1


def spoil(when, wrong="It is 12345 or so."):
    return lambda prompt, text, body: wrong if when(prompt, body) else text


@pytest.mark.parametrize(
    ("check", "edit"),
    [
        ("short", spoil(lambda prompt, body: len(tokens_of(prompt)) == 4, "!" * 8)),
        ("short", spoil(second_time(lambda prompt: prompt == "1"))),
        ("recall", spoil(lambda prompt, body: len(prompt) > 4000)),
        ("tails", spoil(lambda prompt, body: "code" in prompt and len(tokens_of(prompt)) % 64 == 3)),
        ("streams", spoil(second_time(lambda prompt: "Repeat" in prompt))),
        ("seed", lambda prompt, text, body: body.get("cache_salt", "") + text),
        ("cache", spoil(lambda prompt, body: body["cached"] and "code" in prompt)),
        ("reasoning", spoil(lambda prompt, body: body["max_tokens"] == 2048, "Hm.</think>391")),
        ("tools", spoil(lambda prompt, body: "tools" in body, "<tool_call> <function=get_weather>")),
        ("json", spoil(lambda prompt, body: "response_format" in body, '{{"capital": "Lima", "size": "large"}')),
        ("vision", spoil(lambda prompt, body: body["cached"] and "image image" in prompt, "It is red.")),
    ],
)
def test_each_check_fails_on_its_own_kind_of_fault(check, edit, tmp_path):
    with Mock(edit=edit).serving() as url:
        code, rows = qualify(url, tmp_path, "--max-context", "1024", "--require-recall", only=["recall", check])
    assert (code, having(rows, "FAIL")) == (1, {check})


def test_drafts_that_are_never_accepted_fail(tmp_path):
    mock = Mock()
    mock.accepts = (1, 0, 0)
    with mock.serving() as url:
        assert having(qualify(url, tmp_path, only=["mtp"])[1], "FAIL") == {"mtp"}


def test_a_code_that_the_reference_finds_must_be_found(tmp_path):
    with (
        Mock(edit=spoil(lambda prompt, body: len(tokens_of(prompt)) > 600)).serving() as url,
        Mock().serving() as other,
    ):
        assert having(qualify(url, tmp_path, "--reference", other, only=["recall"])[1], "FAIL") == {"recall"}


def test_a_weak_models_limits_are_neither_faults_nor_passes(tmp_path):
    with Mock(edit=spoil(lambda prompt, body: "17*23" in prompt or len(prompt) > 4000)).serving() as url:
        code, rows = qualify(url, tmp_path, only=["recall", "reasoning"])
    assert (code, having(rows, "PASS")) == (0, set())
    assert "wrong from the start" in rows["chat"]["detail"] and "model's own limit" in rows["recall"]["detail"]


@pytest.mark.parametrize(("margin", "status"), [(5.0, "FAIL"), (0.01, "PASS")])
def test_parting_from_the_reference_is_excused_only_at_a_near_tie(margin, status, tmp_path):
    mock = Mock(edit=lambda prompt, text, body: text.replace("Tokyo.", "Tokyo, yes."))
    mock.margin = margin
    with mock.serving() as url, Mock().serving() as reference:
        _, rows = qualify(url, tmp_path, "--reference", reference, only=["reference"])
    assert rows["reference"]["status"] == status


def test_a_difference_that_the_server_cannot_explain_is_no_pass(tmp_path):
    mock = Mock(plain=True, edit=lambda prompt, text, body: f"{text} Take {len(mock.bodies)}.")
    with mock.serving() as url, Mock().serving() as reference:
        _, rows = qualify(url, tmp_path, "--reference", reference, only=["streams", "reference"])
    assert (rows["streams"]["status"], rows["reference"]["status"]) == ("NOT RUN", "FAIL")


def test_only_a_finished_clean_soak_of_this_server_passes(tmp_path):
    mock = Mock()
    with mock.serving() as url:

        def soak_row():
            row = qualify(url, tmp_path / "report", "--soak", str(tmp_path), only=["soak"])[1]["soak"]
            return f"{row['status']} {row['detail']}"

        assert commands.soak([url, "--out", str(tmp_path), "--duration", "0.2s"]) == 0
        assert re.match("PASS .* of 0.2 s covered", soak_row())
        for kind in ("json", "md", "html"):
            assert "under 24 hours is no evidence" in (tmp_path / f"report/qualify.{kind}").read_text("utf-8")
        mock.version = "2.0"
        assert re.match("NOT RUN .*another server", soak_row())
        mock.version = "1.0"
        SoakLog(tmp_path).append(Start(3600, 1, 1, 0))
        assert re.match("NOT RUN unfinished", soak_row())
        mock.rot = "wall"
        assert commands.soak([url, "--out", str(tmp_path), "--max-incidents", "1"]) == 1
        mock.rot = None
        assert re.match("FAIL .*wall", soak_row())
