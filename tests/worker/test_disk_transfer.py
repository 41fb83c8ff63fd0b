import stat
import sys

import pytest
import torch

from tandem.contracts.disk_cache import DiskJob, entry_file
from tandem.device.accelerator import Accelerator
from tandem.worker import disk_transfer


@pytest.fixture
def pools(monkeypatch):
    monkeypatch.setattr(disk_transfer, "_BUFFER_BYTES", 1000)  # less than one tensor, and more than another
    pages = {"a": torch.randn(4, 2, 64, 3).bfloat16(), "b": torch.randn(4, 2, 64, 3).to(torch.float8_e4m3fn)}
    return pages, {"state": torch.randn(2, 30, 30), "ring": torch.randn(2, 3, 5).half()}


@pytest.fixture
def read(pools, tmp_path):
    """The entries "s" and "q" are written from host memory, which holds the card's pools in reverse order."""
    on_card = disk_transfer.Pools(*(list(kind.values()) for kind in pools))
    on_host = disk_transfer.Pools(*([pool.view(torch.uint8).flip(0) for pool in kind] for kind in on_card))
    transfer = disk_transfer.DiskTransfer(on_card, on_host, 1, Accelerator("cpu"))
    write = DiskJob(True, str(tmp_path), [], [("p", 0)], host_snapshots=[("s", 1)], host_pages=[("q", 2)])
    assert transfer.begin(write)().failed == {}
    for entry in "spq":
        entry_file(tmp_path, entry, 1, temporary=True).replace(entry_file(tmp_path, entry, 1))
    return transfer.begin(DiskJob(False, str(tmp_path), [("s", 1)], [("p", 2), ("q", 3)]))


def test_every_byte_comes_back_from_private_files(pools, read, tmp_path):
    assert read().failed == {}
    for pool in [*pools[0].values(), *pools[1].values()]:
        assert torch.equal(*pool.view(torch.uint8).chunk(2))
    assert sys.platform == "win32" or {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data, _: data[:500], "cut off"),
        (lambda data, _: data[:-1], "wrong checksum"),
        (lambda data, _: data + b"\0", "wrong checksum"),
        (lambda data, _: data[:99] + bytes([data[99] ^ 1]) + data[100:], "wrong checksum"),
        (lambda _, other: other, "wrong checksum"),
        (lambda data, _: data[:12] + b"\2" + data[13:], "not in this version's format"),
        (lambda *_: b"", "not in this version's format"),
    ],
)
def test_a_cut_off_changed_or_foreign_file_fails_alone(read, tmp_path, damage, reason):
    file = entry_file(tmp_path, "p", 1)
    file.write_bytes(damage(file.read_bytes(), entry_file(tmp_path, "q", 1).read_bytes()))
    assert read().failed == {"p": reason}
