"""run.py's choices, with pip replaced by a capturer."""

import sys

import pytest

import run


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ({"0000.00.1f.6": ("0x8086", "0x020000")}, False),
        ({"0000.01.00.0": ("0x1002", "0x030000")}, False),
        ({"0000:00:02.0": ("0x8086", "0x030000")}, False),
        ({"0000:00:02.0": ("0x8086", "0x030000"), "0000:03:00.0": ("0x8086", "0x030000")}, True),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of PCI devices")
def test_only_a_discrete_intel_card_counts(tmp_path, monkeypatch, devices, expected):
    monkeypatch.setattr(run.platform, "release", lambda: "6.8.0")
    for address, (vendor, kind) in devices.items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(vendor + "\n")
        (tmp_path / address / "class").write_text(kind + "\n")
    assert run.has_arc_card(tmp_path) is expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("Intel(R) UHD Graphics 770\nIntel(R) Arc(TM) Pro B70 Graphics", True),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", False),
    ],
)
def test_cards_on_windows(monkeypatch, names, expected):
    monkeypatch.setattr(run, "WINDOWS", True)
    monkeypatch.setattr(run, "output_of", lambda *command: names)
    assert run.has_arc_card() is expected


@pytest.mark.parametrize(
    ("build", "system", "driver", "last"),
    [
        ("xpu", "linux", "", "/whl/xpu"),
        ("xpu", "win32", "", "/whl/xpu"),
        ("cuda", "linux", "CUDA Version: 13.0", "torch==="),
        ("cuda", "linux", "CUDA Version: 12.8", "/whl/cu126"),
        ("cuda", "win32", "CUDA Version: 13.1", "/whl/cu130"),
        ("cpu", "linux", "", "torch==="),
        ("cpu", "darwin", "", "torch==="),
    ],
)
def test_configured_indexes_come_first_and_a_card_never_gets_a_cpu_build(monkeypatch, build, system, driver, last):
    monkeypatch.setattr(run, "output_of", lambda *command: driver)
    sources = run.torch_sources(build, system)
    assert "--index-url" not in sources[0]
    assert last in " ".join(sources[-1])


def test_finished_steps_are_skipped_and_failed_ones_repeated(tmp_path, monkeypatch):
    installs, working = [], [False]

    def try_install(self, *arguments, hide_errors=False):
        installs.append(arguments[0])
        return working[0] or arguments[0] != "--editable"

    def set_up(tests=False):
        installs.clear()
        run.set_up(tests=tests)
        return [argument.partition("=")[0] for argument in installs]

    monkeypatch.setattr(run.Environment, "__init__", lambda self, folder: setattr(self, "folder", folder))
    monkeypatch.setattr(run.Environment, "try_install", try_install)
    monkeypatch.setattr(run.Environment, "has", lambda self, module: False)
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setenv("TANDEM_VENV", str(tmp_path))
    monkeypatch.setenv("TANDEM_TORCH", "cpu")
    (tmp_path / "pyproject.toml").write_text("one")

    with pytest.raises(SystemExit, match="pip failed"):
        set_up()
    working[0] = True
    assert set_up() == ["--editable"]
    assert set_up() == []
    assert set_up(tests=True) == ["--editable"]
    assert set_up(tests=True) == set_up() == []
    (tmp_path / "pyproject.toml").write_text("two")
    assert set_up() == ["--editable"]
    monkeypatch.setenv("TANDEM_TORCH", "xpu")
    assert set_up()[:2] == ["torch", "--editable"]
    monkeypatch.delenv("TANDEM_TORCH")
    assert set_up() == []
