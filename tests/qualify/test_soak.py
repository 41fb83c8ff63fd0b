import contextlib
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tandem.cli.qualify_commands import soak
from tandem.qualify.soak.log import SoakLog
from tests.qualify.mock import ROTS, ROTTEN_TEXT, Mock

LIGHT = ["--streams", "2", "--pause", "0.02", "--max-context", "256"]
CALIBRATION = 12


def run(url, out, duration, *flags):
    code = soak([url, "--out", str(out), "--duration", duration, *LIGHT, *flags])
    return code, json.loads((out / "soak.json").read_text("utf-8"))["soak"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def covered(out):
    return sum(count.seconds for count in SoakLog(out).counts)


@contextlib.contextmanager
def soak_process(url, out, *flags):
    command = [sys.executable, "-m", "tandem", "soak", url, "--out", str(out), *LIGHT, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_sound_server_that_writes_code_and_tables_passes(tmp_path):
    mock = Mock()
    with mock.serving() as url:
        code, summary = run(url, tmp_path, "3s")
    assert (code, summary["faults"], summary["wrong_from_start"], summary["excused"]) == (0, {}, [], 0)
    assert summary["covered_seconds"] >= 3 and summary["probe_rounds"] >= 2
    assert all(body["stream"] for body in mock.bodies)


@pytest.mark.parametrize("rot", ROTS)
def test_each_rot_after_a_healthy_start_is_named_and_can_be_replayed(rot, tmp_path, capsys):
    mock = Mock(rot, healthy=CALIBRATION)
    with mock.serving() as url:
        flags = ["--stall-timeout", "1s", "--max-incidents", "1"] if rot == "stall" else []
        code, summary = run(url, tmp_path, "20s", "--probe-interval", "0.1", "--max-incidents", "8", *flags)
    assert code == 1 and rot in summary["faults"]
    assert re.search(f"FAIL.*{rot}", capsys.readouterr().out)
    incident = next(incident for incident in summary["incidents"] if incident["kind"] == rot)
    saved = json.loads((tmp_path / incident["file"]).read_text("utf-8"))
    assert json.loads((tmp_path / saved["replay"].partition("@")[2]).read_text()) in mock.bodies
    assert saved["output_hash"] in summary["degenerate_hashes"]


def test_a_wall_from_the_very_start_is_still_a_fault(tmp_path):
    with Mock("wall").serving() as url:
        code, summary = run(url, tmp_path, "20s", "--max-incidents", "3")
    assert code == 1 and set(summary["faults"]) == {"wall"}


def test_a_probe_that_was_never_right_is_not_corruption(tmp_path, capsys):
    with Mock(edit=lambda prompt, text, body: text.replace("391", "381")).serving() as url:
        code, summary = run(url, tmp_path, "1s")
    assert (code, summary["wrong_from_start"]) == (0, ["17*23"])
    assert "Wrong from the start" in capsys.readouterr().out


def test_a_loop_that_the_model_always_makes_is_its_own(tmp_path):
    with Mock(edit=lambda prompt, text, body: "1, 2, " * 60 if "Count" in prompt else text).serving() as url:
        code, summary = run(url, tmp_path, "1s")
    assert code == 0 and summary["excused"] > 0


def test_a_loop_that_comes_only_from_the_cache_is_the_servers(tmp_path):
    def edit(prompt, text, body):
        return ROTTEN_TEXT["loop"] if body["cached"] and "Count" in prompt else text

    with Mock(edit=edit).serving() as url:
        code, summary = run(url, tmp_path, "20s", "--max-incidents", "1")
    assert code == 1 and "loop" in summary["faults"]


def test_traffic_stays_within_the_context_that_the_model_can_use(tmp_path):
    mock = Mock("wall", 2 * CALIBRATION, edit=lambda prompt, text, body: "No idea." if len(prompt) > 4000 else text)
    with mock.serving() as url:
        assert run(url, tmp_path, "1000s", "--max-context", "9000", "--max-incidents", "1")[0] == 1
    assert SoakLog(tmp_path).count.baseline.context == 512


def test_a_failing_health_check_is_an_incident(tmp_path):
    mock = Mock()
    mock.health = 503
    with mock.serving() as url:
        code, summary = run(url, tmp_path, "20s", "--max-incidents", "1")
    assert (code, list(summary["faults"])) == (1, ["unhealthy"])


def test_an_outage_covers_no_time_and_ends_the_run(tmp_path):
    with Mock("server error", healthy=CALIBRATION).serving() as url:
        began = time.monotonic()
        code, summary = run(url, tmp_path, "60s", "--give-up-after", "1s", "--probe-interval", "0.4s")
    assert code == 1 and summary["covered_seconds"] < time.monotonic() - began - 1
    assert "no complete answer" in summary["notes"][0]


def test_a_killed_soak_resumes_with_its_hours_and_its_first_standard(tmp_path):
    mock = Mock()
    with mock.serving() as url:
        with soak_process(url, tmp_path, "--duration", "20s"):
            wait_until(lambda: covered(tmp_path) > 0 and SoakLog(tmp_path).count.baseline)
            assert soak([url, "--out", str(tmp_path)]) == 2  # The folder is in use.
        with (tmp_path / "soak.jsonl").open("a") as log:
            log.write('{"event": "covered", "seconds": 99')
        before, kept = (tmp_path / "soak.jsonl").read_bytes(), covered(tmp_path)
        began = time.monotonic()
        code, summary = run(url, tmp_path, f"{kept + 0.5}s")
        assert (code, summary["runs"]) == (0, 2)
        assert kept + 0.5 <= summary["covered_seconds"] <= kept + time.monotonic() - began
        assert (tmp_path / "soak.jsonl").read_bytes().startswith(before)

        mock.rot = "wrong answer"
        code, summary = run(url, tmp_path, "1h", "--max-incidents", "1")
        assert (code, summary["wrong_from_start"]) == (1, [])
        mock.rot = None
        assert run(url, tmp_path, "1s")[0] == 1  # A rerun does not forget.


@pytest.mark.parametrize("attribute", ["model", "version"])
def test_another_server_starts_a_new_count(attribute, tmp_path):
    mock = Mock()
    with mock.serving() as url, ThreadPoolExecutor() as pool:
        running = pool.submit(run, url, tmp_path, "3s")
        wait_until(lambda: covered(tmp_path) > 0)
        setattr(mock, attribute, "other")
        code, summary = running.result()
    (earlier,) = summary["earlier_counts"]
    assert (code, earlier["ended_by"]) == (0, [attribute])
    assert earlier["covered_seconds"] > 0 and summary["covered_seconds"] >= 3


def test_restarted_workers_are_the_same_server_but_other_flags_are_not(tmp_path):
    mock = Mock()
    with mock.serving() as url:
        for pid, flags, counts in [(1, ["-pp", "2"], 1), (2, ["-pp", "2"], 1), (2, ["-tp", "2"], 2)]:
            mock.status = {"ranks": [{"pid": pid}], "restarts": pid, "launch_arguments": ["serve", *flags]}
            run(url, tmp_path, "0.1s")
            assert len(SoakLog(tmp_path).counts) == counts


@pytest.mark.parametrize("store", [False, True])
def test_the_proxy_passes_live_traffic_unchanged_and_stores_text_only_if_asked(store, tmp_path):
    mock = Mock(key="the-key", edit=lambda prompt, text, body: "Private " + "!" * 50 if "bad" in prompt else text)
    flags = [
        "--proxy",
        "0",
        "--streams",
        "0",
        "--max-incidents",
        "2",
        "--api-key",
        "the-key",
        *["--store-text"] * store,
    ]
    with mock.serving() as url, soak_process(url, tmp_path, *flags) as process:
        proxy = process.stderr.readline().split()[-1]
        assert proxy.startswith("http://127.0.0.1:")
        wait_until(lambda: SoakLog(tmp_path).counts and SoakLog(tmp_path).count.baseline)

        def ask(base, text, stream=True, key="the-key"):
            body = {"model": "mock", "messages": [{"role": "user", "content": text}], "max_tokens": 99, "seed": 1}
            body |= {"stream": stream, "cache_salt": base}
            return httpx.post(base + "/chat/completions", json=body, headers={"authorization": f"Bearer {key}"})

        assert ask(proxy, "Private story").content == ask(url, "Private story").content
        assert ask(proxy, "Private story", key="other").status_code == 401
        assert httpx.get(f"{proxy}/models", headers={"host": "rebound.example"}).status_code == 403
        assert all("!!!" in ask(proxy, "Private and bad", stream).text for stream in (True, False))
        assert process.wait(60) == 1
    count = SoakLog(tmp_path).count
    assert (count.faults, count.total("live_requests")) == ({"wall": 2}, 3)
    stored = "".join(file.read_text("utf-8") for file in tmp_path.rglob("*.*"))
    assert ("Private" in stored) == store and "the-key" not in stored


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_a_stopped_soak_reports_that_it_is_unfinished(tmp_path):
    with Mock().serving() as url, soak_process(url, tmp_path, "--duration", "30s") as process:
        wait_until(lambda: covered(tmp_path) > 0)
        process.terminate()
        assert process.wait(60) == 2
    assert "no evidence of stability" in (tmp_path / "soak.md").read_text("utf-8")
