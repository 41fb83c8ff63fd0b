import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tandem.cli import qualify_commands as commands
from tandem.errors import TandemError
from tandem.qualify.bench import BenchResult
from tandem.qualify.compare import Comparison
from tandem.qualify.qualification import Qualification
from tandem.qualify.reports import formats
from tandem.qualify.reports.launcher import launcher_scripts
from tandem.qualify.reports.redact import redact
from tandem.qualify.soak.log import SoakLog
from tandem.qualify.soak.report import SoakResult, summarise
from tandem.qualify.units import parse_span
from tests.qualify.mock import Mock
from tests.support.shell import run_in_shell

SAMPLES = Path(__file__).parent / "samples"
SMALL = ["--prompt-tokens", "100", "--output-tokens", "8", "--runs", "1"]
AWKWARD = 'it\'s "$(echo run)" `echo run`; a|b\n<b>bold</b> ![x](y) ``` \x1b[31m'
STATUS = {
    "versions": {"torch": "2.13.0", "driver": "32.0.101.8"},
    "ranks": [{"pid": 7, "device": "xpu:0", "card": "Arc Pro B70", "note": AWKWARD}],
    "proofs": [{"name": "link", "result": "passed at tcp://192.168.1.20:29501"}],
    "launch_arguments": [
        *("serve", "/home/owner/my models/q", "--served-model-name", AWKWARD, "--api-key", "key-one", "key-two"),
        *("--master-addr=rig7", "--max-num-batched-tokens", "8192", "--host", "0.0.0.0"),
    ],
    "environment": {"ZE_AFFINITY_MASK": "0,1", "HF_TOKEN": "key-three", "HF_HOME": "/home/owner/hf", "A B": "1"},
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    mock = Mock(key="key-one")
    mock.model, mock.status = AWKWARD, STATUS
    with mock.serving() as url:
        assert commands.bench([url, "--out", str(folder), "--api-key", "key-one", *SMALL]) == 0
    return folder


def test_reports_hold_the_cards_and_no_secret_address_or_home(report):
    files = {file.name: file.read_text("utf-8") for file in report.iterdir()}
    assert set(files) == {"bench.json", "bench.md", "bench.html", "launcher.sh"}
    for private in ("key-one", "key-two", "key-three", "owner", "192.168.1.", "rig7"):
        assert private not in "".join(files.values())
    for name in ("bench.md", "bench.html"):
        assert all(fact in files[name] for fact in ("Arc Pro B70", "32.0.101.8", "passed at", "ZE_AFFINITY_MASK"))


def test_a_servers_text_stays_text(report):
    rendered = MarkdownIt("commonmark").enable("table").render((report / "bench.md").read_text("utf-8"))
    for page in (rendered, (report / "bench.html").read_text("utf-8")):
        assert "a|b" in page and "&lt;b&gt;bold" in page
        assert not any(markup in page for markup in ("<b>", "<img", "<script", "<link", "\x1b"))


@pytest.mark.skipif(not shutil.which("sh") or sys.platform == "win32", reason="needs a POSIX shell")
def test_the_launcher_passes_every_value_literally(report, tmp_path):
    stand_in = tmp_path / "tandem"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\0" "$HF_HOME" "$ZE_AFFINITY_MASK" "$@"\n')
    stand_in.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": "/my home", "LAN_ADDRESS": "here"}
    printed = subprocess.run([report / "launcher.sh", "-x"], env=env, capture_output=True, text=True, check=True).stdout
    assert printed.split("\0")[:-1] == [
        *("/my home/hf", "0,1", "serve", "/my home/my models/q", "--served-model-name", AWKWARD),
        *("--master-addr=here", "--max-num-batched-tokens", "8192", "--host", "0.0.0.0", "-x"),
    ]


FROM_WINDOWS = {
    "versions": {"system": "Windows 11"},
    "launch_arguments": ["serve", "~\\my models\\Übung\\", "--name", 'a "b & c" 9%PATH% !x! ^', "--host=LAN_ADDRESS"],
    "environment": {"HF_HOME": "~\\hf", "CCL_X": 'a&b "c&d" 5%'},
}


def test_a_server_on_windows_also_gets_a_launcher_for_cmd():
    assert launcher_scripts(FROM_WINDOWS)["launcher.cmd"].split("\r\n")[-6:] == [
        'set "CCL_X=a&b "c^&d" 5%%"',
        r'set "HF_HOME=%USERPROFILE%\hf"',
        r'tandem "serve" "%USERPROFILE%\my models\Übung\\" ^',
        '  "--name" "a ""b & c"" 9%%PATH%% !x! ^" ^',
        '  "--host=%LAN_ADDRESS%" %*',
        "",
    ]
    broken = launcher_scripts(FROM_WINDOWS | {"launch_arguments": ["serve", "a\ncalc"]})["launcher.cmd"]
    assert "calc" not in broken and "line break" in broken


@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd")
@pytest.mark.parametrize("folder", ["plain", "Übung"], ids=["ascii", "beyond ascii"])
def test_the_launcher_for_cmd_passes_every_value_literally(tmp_path, folder):
    status = FROM_WINDOWS | {
        "launch_arguments": [word.replace("Übung", folder) for word in FROM_WINDOWS["launch_arguments"]]
    }
    (tmp_path / "launcher.cmd").write_bytes(launcher_scripts(status)["launcher.cmd"].encode())
    got = run_in_shell("launcher.cmd -x", tmp_path, USERPROFILE="C:\\A & B", LAN_ADDRESS="here")
    model, name = f"C:\\A & B\\my models\\{folder}\\", FROM_WINDOWS["launch_arguments"][3]
    assert got["arguments"] == ["serve", model, "--name", name, "--host=here", "-x"]
    assert (got["environment"]["HF_HOME"], got["environment"]["CCL_X"]) == ("C:\\A & B\\hf", 'a&b "c&d" 5%')


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (r"C:\Users\Some One\models\q", r"~\models\q"),
        ("/Users/owner/a:/root/b:/srv/root/c", "~/a:~/b:/srv/root/c"),
        ("http://name:word@rig7:8000/v1", "http://LAN_ADDRESS:8000/v1"),
        ("rig7.local, 10.0.0.7, 100.64.1.2, fd12:3456::1", ", ".join(["LAN_ADDRESS"] * 4)),
        ("hf_" + "a" * 34, "REMOVED"),
        ("http://127.0.0.1:8000/v1 at 2026-01-02T03:04:05Z on 0000:03:00.0, 1.6.33.4, level_zero:0,1", None),
    ],
)
def test_redaction(text, clean):
    assert redact(text) == (clean or text)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("bench", BenchResult), ("compare", Comparison), ("soak", SoakResult), ("qualify", Qualification)],
)
def test_saved_results_still_open_and_newer_ones_are_refused(kind, shape, tmp_path):
    assert formats.load(SAMPLES / f"{kind}.json", kind, shape).tandem_version == "0.1.0"
    newer = json.loads((SAMPLES / f"{kind}.json").read_text("utf-8")) | {"version": formats.VERSION + 1}
    (tmp_path / "newer.json").write_text(json.dumps(newer))
    with pytest.raises(TandemError, match="Upgrade Tandem"):
        formats.load(tmp_path / "newer.json", kind, shape)


def test_a_saved_log_and_incident_still_open_and_a_newer_log_is_refused(tmp_path):
    assert summarise(SoakLog(SAMPLES)) == formats.load(SAMPLES / "soak.json", "soak", SoakResult).soak
    assert formats.load(SAMPLES / "incident.json", "incident", dict)["kind"] == "wall"
    (tmp_path / "soak.jsonl").write_text('{"format": "tandem-soak-log", "version": 99}\n')
    with pytest.raises(TandemError, match="Upgrade Tandem"):
        SoakLog(tmp_path)


@pytest.mark.parametrize("command", [commands.bench, commands.soak, commands.qualify])
def test_a_command_that_cannot_run_exits_2_and_says_why(command, tmp_path, capsys):
    (tmp_path / "file").write_text("")
    with Mock(key="right").serving() as url, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for arguments, cause in [
            ([f"http://127.0.0.1:{silent.getsockname()[1]}/v1"], "Cannot reach"),
            (["8000"], "not a URL"),
            ([url], "--api-key"),
            ([url, "--api-key", "right", "--model", "other"], "no such model"),
            ([url, "--api-key", "right", "--out", str(tmp_path / "file")], "another --out"),
        ]:
            assert command(["--out", str(tmp_path), *arguments]) == 2
            assert cause in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "[]", '{"format": "tandem-bench", "version": 1}', "\ufeff{"])
def test_a_damaged_run_is_refused(content, tmp_path, capsys):
    (tmp_path / "bench.json").write_text(content, "utf-8")
    assert commands.compare([str(tmp_path), str(SAMPLES), "--out", str(tmp_path)]) == 2
    assert "tandem-bench file" in capsys.readouterr().err


def test_lengths_of_time():
    assert [parse_span(text) for text in ("25", "25s", "1h30m", "168H", "1.5 d")] == [25, 25, 5400, 604_800, 129_600]
    for text in ("", "-1h", "soon", "5ms", "nan"):
        with pytest.raises(ValueError, match="length of time"):
            parse_span(text)


def test_the_commands_need_no_torch_and_no_other_part_of_tandem():
    script = "import sys, tandem.cli.qualify_commands; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" not in modules
    assert {name.split(".")[1] for name in modules if name.startswith("tandem.")} == {
        "cli",
        "connections",
        "errors",
        "files",
        "host_names",
        "qualify",
        "version",
    }


def test_reports_open_with_the_setup_and_compare_names_what_differs(tmp_path):
    rank = {"card": {"name": "Arc Pro B70"}}
    common = {"ranks": [rank, rank], "weight_format": "fp8", "tensor_parallel_size": 1, "pipeline_parallel_size": 1}
    for name, kind, flags in [("a", "tensor", ["-tp", "2"]), ("b", "pipeline", ["-pp=2", "--enforce-eager"])]:
        mock = Mock()
        mock.status = common | {f"{kind}_parallel_size": 2, "launch_arguments": ["serve", "m", *flags, "--seed", "1"]}
        with mock.serving() as url:
            assert commands.bench([url, "--out", str(tmp_path / name), *SMALL]) == 0
    opening = (tmp_path / "a" / "bench.md").read_text("utf-8").split("\n\n")[2]
    assert opening.startswith("Hardware: 2 x Arc Pro B70; format: fp8; split: tensor parallel 2")
    commands.compare([str(tmp_path / "a"), str(tmp_path / "b"), "--out", str(tmp_path)])
    table = (tmp_path / "compare.md").read_text("utf-8").replace("\\", "").partition("| What differs")[2]
    assert table.partition("\n\n")[0].splitlines()[2:] == [
        "| split | tensor parallel 2 | pipeline parallel 2 |",
        "| -tp | 2 | - |",
        "| -pp | - | 2 |",
        "| --enforce-eager | - | set |",
    ]


def test_compare_reads_the_benchmark_in_a_qualification(tmp_path, capsys):
    saved = json.loads((SAMPLES / "qualify.json").read_text("utf-8"))
    saved["speed"] = json.loads((SAMPLES / "bench.json").read_text("utf-8"))
    (tmp_path / "qualify.json").write_text(json.dumps(saved))
    commands.compare([str(tmp_path), str(SAMPLES / "bench.json"), "--out", str(tmp_path)])
    result = formats.load(tmp_path / "compare.json", "compare", Comparison)
    assert result.a == result.b and result.differences
    (tmp_path / "qualify.json").write_text(json.dumps(saved | {"speed": None}))
    assert commands.compare([str(tmp_path / "qualify.json"), str(SAMPLES), "--out", str(tmp_path)]) == 2
    assert "holds no benchmark" in capsys.readouterr().err
