import json
import shutil
from pathlib import Path

import pytest

from tandem.cli.qualify_commands import soak
from tandem.errors import TandemError
from tandem.qualify.reply import CHAT, Call, Fault, Reply
from tandem.qualify.reports.publish import publish
from tandem.qualify.server import ServerFacts
from tandem.qualify.soak.log import Covered, Identity, Incident, SoakLog, Start
from tandem.qualify.soak.report import soak_document, soak_result
from tests.qualify.mock import Mock

HOUR = 3600


def written(folder, *events, duration=HOUR):
    log = SoakLog(folder)
    log.claim()
    for event in (Identity({"model": "m"}), Start(duration, 1, 0, 0.0), *events):
        log.append(event)
    return log.path


def verdict(folder):
    return soak_result(SoakLog(folder), ServerFacts()).verdict


@pytest.fixture
def failed(tmp_path):
    """The incident is line 5 of 6."""
    return written(tmp_path, Covered(1.0), Incident("wall", "'!!!!!'", "17*23", 1.0), Covered(HOUR))


@pytest.mark.parametrize("junk", [b"XXXXXXXX", b"11111111", b"\0" * 8, b"\n" * 8])
def test_eight_bytes_overwritten_anywhere_in_an_incident_are_named(failed, junk):
    whole = failed.read_bytes()
    start = whole.index(b'{"event": "incident"')
    for at in range(start, whole.index(b"\n", start) + 1):
        failed.write_bytes(whole[:at] + junk + whole[at + 8 :])
        with pytest.raises(TandemError, match=r"Line ([5-9]|1\d) of .*soak\.jsonl is damaged"):
            SoakLog(failed.parent)


def test_a_damaged_log_is_not_resumed_and_not_touched(failed, capsys):
    damaged = failed.read_bytes().replace(b'"kind": ', b"XXXXXXXX")
    failed.write_bytes(damaged)
    with Mock().serving() as url:
        assert soak([url, "--out", str(failed.parent), "--duration", "1s"]) == 2
    assert "Line 5 of" in capsys.readouterr().err and failed.read_bytes() == damaged


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [(b'"seconds": 1.0', b'"seconds": 9e9', 4), (b'"incident", "kind"', b'"note", "text"', 5), (b"3600,", b"36,", 3)],
)
def test_a_change_that_is_still_json_is_named(failed, old, new, line):
    failed.write_bytes(failed.read_bytes().replace(old, new, 1))
    with pytest.raises(TandemError, match=f"Line {line} of"):
        SoakLog(failed.parent)


def test_a_deleted_line_is_noticed(failed):
    failed.write_bytes(b"".join(line for line in failed.read_bytes().splitlines(True) if b"incident" not in line))
    with pytest.raises(TandemError, match="Line 5 of"):
        SoakLog(failed.parent)


def test_a_log_saved_on_windows_is_the_same_log(failed):
    failed.write_bytes(b"\xef\xbb\xbf" + failed.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    SoakLog(failed.parent).append(Covered(1.0))
    assert SoakLog(failed.parent).count.seconds == HOUR + 2 and verdict(failed.parent) == "FAIL"


@pytest.mark.parametrize(("torn", "result"), [(b'{"event": "covered", "sec', "PASS"), (b'{"event": "incid', "FAIL")])
def test_a_torn_last_line_is_forgiven_after_a_resume_too_but_an_incident_stays_one(tmp_path, torn, result):
    path = written(tmp_path, Covered(HOUR))
    path.write_bytes(path.read_bytes() + torn)
    assert verdict(tmp_path) == result
    SoakLog(tmp_path).append(Start(HOUR, 1, 0, 0.0))
    assert verdict(tmp_path) == result


def test_a_log_without_checksums_keeps_its_tears_but_not_its_damage(tmp_path):
    path = Path(shutil.copy(Path(__file__).parent / "samples" / "soak.jsonl", tmp_path))
    whole = path.read_bytes()
    path.write_bytes(whole + b'{"event": "covered", "seco\n' + whole.splitlines(True)[2])
    assert len(SoakLog(tmp_path).count.starts) == 2
    path.write_bytes(whole.replace(b'"kind": ', b"XXXXXXXX"))
    with pytest.raises(TandemError, match="Line 6 of"):
        SoakLog(tmp_path)


@pytest.mark.parametrize(("hours", "warned"), [(23.9, True), (24, False)])
def test_every_report_of_a_soak_under_a_day_says_that_it_is_no_evidence(tmp_path, hours, warned):
    written(tmp_path, Covered(hours * HOUR), duration=hours * HOUR)
    publish(tmp_path, "soak", soak_result(SoakLog(tmp_path), ServerFacts()), soak_document, [])
    reports = [(tmp_path / f"soak.{kind}").read_text("utf-8") for kind in ("json", "md", "html")]
    assert json.loads(reports[0])["verdict"] == "PASS"
    assert ["no evidence of stability" in report for report in reports] == [warned] * 3


def cut_after_line(path, count):
    path.write_bytes(b"".join(path.read_bytes().splitlines(True)[:count]))


def test_a_log_that_lost_its_last_incident_does_not_replace_the_report_that_failed(tmp_path, capsys):
    path = written(tmp_path, Covered(HOUR), Incident("wall", "'!!!!!'", "17*23", HOUR), Covered(1.0))
    publish(tmp_path, "soak", soak_result(SoakLog(tmp_path), ServerFacts()), soak_document, [])
    cut_after_line(path, 5)
    assert verdict(tmp_path) == "FAIL"
    cut_after_line(path, 4)
    with Mock().serving() as url:
        assert soak([url, "--out", str(tmp_path), "--duration", "1s"]) == 2
    assert "soak.json records an incident" in capsys.readouterr().err
    assert json.loads((tmp_path / "soak.json").read_text("utf-8"))["verdict"] == "FAIL"


def test_an_incidents_file_shows_the_loss_when_no_report_was_written(tmp_path):
    path = written(tmp_path, Covered(HOUR))
    SoakLog(tmp_path).add_incident(Fault("wall", "'!!!!!'"), Call("17*23", CHAT, {}), Reply(sent={}, started=0.0))
    assert verdict(tmp_path) == "FAIL"
    cut_after_line(path, 4)
    with pytest.raises(TandemError, match=r"0001-wall\.json records an incident"):
        SoakLog(tmp_path)


def test_the_files_of_a_deleted_log_do_not_count_against_a_new_one(tmp_path):
    samples = Path(__file__).parent / "samples"
    (tmp_path / "incidents").mkdir()
    shutil.copy(samples / "soak.json", tmp_path)
    shutil.copy(samples / "incident.json", tmp_path / "incidents" / "0001-wall.json")
    written(tmp_path, Covered(HOUR))
    assert verdict(tmp_path) == "PASS"
