"""`tandem report`, and the records that a server saves for it."""

import json
import logging
import os
import subprocess
import zipfile

import httpx
import psutil
import pytest

from tandem.cli.launch import launch_parser, parse_launch
from tandem.cli.report import command, run_record
from tandem.cli.report.privacy import without_prompts
from tandem.cli.report.run_record import RunRecord, saved_runs
from tandem.errors import TandemError
from tests.support.models.checkpoints import write_checkpoint
from tests.support.sabotage import Saboteur
from tests.support.server import TANDEM, serve

KEY, HUB_TOKEN, PROMPT, USER = "open-sesame-4711", "plain-hub-credential", "the quince is ripe", "marigold"
log = logging.getLogger("tandem")


def files_of(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def faults_in(files):
    return [json.loads(text) for name, text in sorted(files.items()) if "/fault-" in name]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The listing and the files of two bundles: after rank 1 has hung, and after the server has been killed."""
    folder = tmp_path_factory.mktemp("report")
    home = folder / USER
    saboteur = Saboteur(folder)
    user = {"HOME": str(home), "USERPROFILE": str(home), "LOGNAME": USER, "TANDEM_CACHE_DIR": str(home / "cache")}
    model = write_checkpoint(home / f"{USER}_model", layers=2, mtp=False)

    def report(name):
        line = [*TANDEM, "report", "--out", str(folder / name)]
        listing = subprocess.run(line, env=os.environ | user, capture_output=True, text=True, check=True).stdout
        return listing, files_of(folder / name)

    flags = ["--devices", "cpu,cpu", "-tp", "2", "--step-timeout", "8", "--api-key", KEY]
    flags += ["--default-chat-template-kwargs", json.dumps({"system": PROMPT})]
    with serve(model, *flags, env=saboteur.environment | user | {"HF_TOKEN": HUB_TOKEN}) as server:
        client = httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300)
        assert client.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": PROMPT}).status_code == 400
        saboteur.order(1, "hang", "decode", last_words=f"driver: {KEY} {HUB_TOKEN} {home}/cache /media/{USER}/disk")
        assert client.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 4}).status_code == 200
        running = report("running.zip")
        psutil.Process(json.loads(next(text for name, text in running[1].items() if "run.json" in name))["pid"]).kill()
        server.process.wait()
    return running, report("ended.zip")


def test_the_record_names_the_rank_that_hangs_with_the_gil_and_shows_where(reports):
    listing, files = reports[0]
    (fault,) = faults_in(files)
    assert (fault["format"], fault["version"], fault["phase"]) == ("tandem-fault", 1, "serving")
    assert fault["suspect_ranks"] == [1] and "--step-timeout" in fault["reason"]
    # The rank may take the GIL before its other thread has sent the prefill's result, which then stays in flight too.
    kinds = [step["kind"] for step in fault["steps_in_flight"]]
    assert "decode" in kinds[:2]
    waiting, hung = fault["workers"]
    assert (waiting["activity"], hung["activity"]) == ("waiting for another rank", "busy")
    (main,) = [thread for thread in hung["stacks"] if thread["holds_gil"]]
    assert main["calls"][0].startswith("hang_with_the_gil (tests/support/sabotage.py:")
    assert any("host/mailbox.py" in thread["calls"][0] for thread in waiting["stacks"])
    assert hung["kernels"]["decode_attention"] == "torch"
    assert f"rank 1: busy; in a {kinds[0]} step" in listing


def test_a_bundle_lists_its_files_while_the_server_runs_and_after_it_has_died(reports):
    for (listing, files), state in zip(reports, ("(running)", "(ended)"), strict=True):
        contents = json.loads(files["contents.json"])
        assert contents["version"] == 1 and contents["files"].keys() == files.keys() - {"contents.json"}
        assert all(name in listing for name in contents["files"]) and state in listing
        by_name = {name.rpartition("/")[2]: text for name, text in files.items()}
        assert "--step-timeout" in json.loads(by_name["run.json"])["launch_arguments"]
        assert len(json.loads(by_name["status.json"])["ranks"]) == 2
        assert "torch" in json.loads(by_name["machine.json"])["versions"]
        assert "points to rank 1" in by_name["log.txt"] and "refused with 400" in by_name["log.txt"]


def test_no_key_prompt_or_user_name_is_in_a_bundle(reports):
    for _, files in reports:
        assert "driver: REMOVED REMOVED ~" in faults_in(files)[0]["workers"][1]["output"][-1]
        everything = "\n".join([*files, *files.values()])
        assert [private for private in (KEY, HUB_TOKEN, "quince", USER) if private in everything] == []


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Returns a function that makes a run's record. Each run begins one second after the one before it."""
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(command, "read_hardware", dict)
    seconds = iter(range(10**6))
    monkeypatch.setattr(run_record.formats, "timestamp", lambda: f"2026-01-01T{next(seconds):06}Z")
    launch = parse_launch(launch_parser("tandem serve", ""), ["model", "--api-key", KEY])
    return lambda: RunRecord(launch)


def bundle(tmp_path):
    assert command.main(["--out", str(tmp_path / "out.zip")]) == 0
    return files_of(tmp_path / "out.zip")


def test_an_exception_that_quotes_a_prompt_is_saved_without_its_message(new_run, tmp_path):
    with pytest.raises(KeyError), new_run():
        try:
            raise ExceptionGroup(PROMPT, [ValueError(PROMPT)])
        except ExceptionGroup:
            log.exception("Task failed\nfuture: <Task exception=%r>", PROMPT)
        raise KeyError(PROMPT)
    (saved,) = [text for name, text in bundle(tmp_path).items() if name.endswith("log.txt")]
    assert "ValueError" in saved and "KeyError" in saved and "test_report.py" in saved and "quince" not in saved


def test_flags_that_can_hold_a_prompt_are_saved_without_their_values():
    line = ["serve", "m", f"--chat-template=- {PROMPT}", "--model-preset", f"a={PROMPT}", f"b={PROMPT}", "--port", "1"]
    assert " ".join(without_prompts(line)) == "serve m --chat-template REMOVED --model-preset REMOVED --port 1"


def test_a_run_keeps_its_first_and_last_faults_and_the_end_of_its_log(new_run, monkeypatch, tmp_path):
    monkeypatch.setattr(run_record, "_LOG_BYTES", 2000)
    with pytest.raises(TandemError), new_run() as run:
        for number in range(40):
            run.save_fault({"reason": str(number), "suspect_ranks": [], "steps_in_flight": []})
        raise TandemError(f"The last words, with x{KEY}x")
    files = bundle(tmp_path)
    assert [int(fault["reason"]) for fault in faults_in(files)] == [*range(5), *range(25, 40)]
    (saved,) = [text for name, text in files.items() if name.endswith("log.txt")]
    assert 2000 < len(saved) <= 4000 and saved.rstrip().endswith("Exiting: The last words, with xREMOVEDx")


def test_failing_starts_displace_neither_a_run_with_faults_nor_a_running_server(new_run, monkeypatch):
    for has_fault in (True, False):
        with new_run() as run:
            run.save_status({})
            if has_fault:
                run.save_fault({"suspect_ranks": []})
    with new_run():
        running, _, with_fault = saved_runs()
    monkeypatch.setattr(run_record, "is_running", lambda run: run == running)
    for _ in range(12):
        with new_run():
            pass
    assert len(saved_runs()) == 3 + 6 and {running, with_fault} < set(saved_runs())


def test_a_folder_that_cannot_be_written_costs_only_warnings(new_run, tmp_path, caplog, capsys):
    (tmp_path / "cache").write_text("a file")
    with new_run() as run:
        run.save_fault({"suspect_ranks": [0]})
    assert "Cannot save fault-000001.json" in caplog.text and "Saved a record" not in caplog.text
    assert list(bundle(tmp_path)) == ["contents.json", "machine.json"]
    printed = capsys.readouterr()
    assert "No server has saved a run" in printed.out and "Traceback" not in printed.err


def test_a_damaged_record_is_bundled_as_it_is(new_run, tmp_path, capsys):
    with new_run():
        (saved_runs()[0] / "fault-000001.json").write_bytes(b'{"time": "\xff\0\0')
    assert any('{"time"' in text for text in bundle(tmp_path).values())
    assert "fault-000001.json: damaged" in capsys.readouterr().out


def test_only_an_earlier_report_is_overwritten(new_run, tmp_path):
    assert bundle(tmp_path).keys() == bundle(tmp_path).keys()
    (tmp_path / "out.zip").write_text("notes")
    with pytest.raises(TandemError, match="not an earlier report"):
        bundle(tmp_path)
    with pytest.raises(TandemError, match="Cannot write"):
        command.main(["--out", str(tmp_path)])
