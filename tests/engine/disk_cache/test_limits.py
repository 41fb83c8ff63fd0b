"""The disk cache as a guest on a disk: its size, the free space, its writes, and others who change its folder."""

import os
import shutil
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tandem.contracts.tensor_spec import GIB
from tandem.engine.disk_cache import limits, writer
from tandem.engine.disk_cache.folder import CacheFolder, Files, disk_bytes
from tests.engine.disk_cache.steps import cached, disk, entry_files, restart, written
from tests.support.simulated.scheduler import text
from tests.support.simulated.worker import PAGE_BYTES
from tests.support.waiting import until

ENTRY = f"64-{'a' * 32}-{'b' * 32}.kv"


def bytes_in(folder):
    return sum(disk_bytes(file.stat().st_size) for file in entry_files(folder))


def write(engine, *prompts):
    for prompt in prompts:
        cached(engine, prompt)
        written(engine)


def test_the_limit_holds_and_what_was_used_last_stays(start, folder):
    folder.mkdir(parents=True)
    (folder / "notes.txt").touch()
    engine = start(disk_cache_gb=40 * PAGE_BYTES / GIB)
    for seed, length in [(1, 1000), (2, 1000), (1, 1100), (3, 1000), (4, 5000)]:
        write(engine, text(length, seed))
        assert bytes_in(folder) == disk(engine)["bytes"] <= 40 * PAGE_BYTES
    restart(engine)
    assert [cached(engine, text(1100, seed)) for seed in (1, 3, 2)] == [1098, 998, 0]
    written(engine)
    engine.close()
    assert 0 < disk(start(disk_cache_gb=20 * PAGE_BYTES / GIB))["bytes"] <= 20 * PAGE_BYTES
    until(lambda: len(entry_files(folder)) <= 22)
    assert (folder / "notes.txt").exists()


def test_a_small_disk_keeps_its_reserve_and_the_newest_conversations(start, folder, monkeypatch, caplog):
    size, other_files = 100 * PAGE_BYTES, [50 * PAGE_BYTES]

    def usage(_):
        return SimpleNamespace(total=size, free=size - other_files[0] - bytes_in(folder))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    engine = start()
    assert "The disk cache is limited to" in caplog.text and disk(engine)["limit_bytes"] == 40 * PAGE_BYTES
    for seed in range(4):
        write(engine, text(1000, seed))
        assert usage(folder).free >= size / 10
    other_files[0] = 70 * PAGE_BYTES
    write(engine, text(1000, 4))
    assert usage(folder).free >= size / 10
    restart(engine)
    assert [cached(engine, text(1000, seed)) for seed in (4, 3)] == [998, 0]


def test_a_write_that_finds_the_disk_full_evicts_and_is_tried_again(start, switches, folder, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_PAUSE_SECONDS", 0)
    engine = start()
    write(engine, text(500, 1), text(500, 2))
    (switches / "disk-full").write_text(str(len(entry_files(folder))))  # A quota, which the free space does not show.
    write(engine, text(500, 3))
    restart(engine)
    assert [cached(engine, text(500, seed)) for seed in (3, 2)] == [498, 498]

    (switches / "disk-full").write_text("0")
    write(engine, text(500, 4))
    assert "Not writing to the disk cache for a minute: No space left" in caplog.text
    until(lambda: not entry_files(folder))
    assert (disk(engine)["bytes"], engine.stats().restarts) == (0, 1)


def test_after_the_folder_is_deleted_a_conversation_is_written_again(start, folder):
    engine = start()
    write(engine, text(500, 1), text(500, 2))
    shutil.rmtree(folder.parent)
    write(engine, text(500, 1))
    assert disk(engine)["entries"] == len(entry_files(folder)) == 9
    engine.sleep().result(60)
    assert (cached(engine, text(500, 1)), disk(engine)["bad_entries"]) == (498, 0)


def test_two_servers_on_one_folder_keep_to_the_limit_together(start, folder):
    engines = [start(disk_cache_gb=40 * PAGE_BYTES / GIB) for _ in range(2)]
    for seed in range(5):
        write(engines[seed % 2], text(1000, seed))
        assert bytes_in(folder) <= 40 * PAGE_BYTES
    for seed, engine in enumerate(engines):  # Now both write at once.
        cached(engine, text(1000, 5 + seed))
    for engine in engines:
        written(engine)
    until(lambda: not list(folder.rglob("*.tmp")))
    until(lambda: len(list(folder.glob("*.kv.0"))) <= 40)
    assert disk(start())["written_bytes_today"] > 5 * 16 * PAGE_BYTES


def test_the_daily_limit_outlasts_a_new_server_and_ends_at_midnight(start, folder, monkeypatch, caplog):
    settings = {"disk_cache_daily_gb": 20 * PAGE_BYTES / GIB}
    engine = start(**settings)
    write(engine, text(1000, 1))
    first = bytes_in(folder)
    assert disk(engine)["written_bytes"] == disk(engine)["written_bytes_today"] == first
    engine.close()
    engine = start(**settings)
    write(engine, text(1000, 2))
    assert (disk(engine)["written_bytes"], disk(engine)["written_bytes_today"], bytes_in(folder)) == (0, first, first)
    assert "--disk-cache-daily-gb" in caplog.text
    monkeypatch.setattr(limits, "datetime", SimpleNamespace(date=SimpleNamespace(today=lambda: date(2999, 1, 1))))
    write(engine, text(1000, 3))
    assert (disk(engine)["written_bytes_today"], bytes_in(folder)) == (first, 2 * first)


def test_the_days_record_is_replaced_once_after_all_jobs_of_a_conversation(start, folder, monkeypatch):
    """A job waits for the file thread, on which a busy disk can hold a replacement for seconds."""
    record_writes, calls = CacheFolder.record_writes, []

    def counted(self, staging, day, nbytes):
        calls.append((nbytes, bytes_in(folder)))
        record_writes(self, staging, day, nbytes)

    monkeypatch.setattr(writer, "_ENTRIES_PER_WRITE", 4)
    monkeypatch.setattr(CacheFolder, "record_writes", counted)
    write(start(), text(1000, 1))
    assert len(entry_files(folder)) > 4
    assert calls == [(bytes_in(folder), bytes_in(folder))]


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"day": "x", "nbytes": 1, "version": 2}'])
def test_a_damaged_or_newer_record_of_writes_is_not_read(tmp_path, content):
    folder = CacheFolder(str(tmp_path))
    folder.open()
    (folder.path / "writes.json").write_bytes(content)
    assert folder.survey([]).writes is None


def test_another_servers_unverified_entries_count_until_they_are_stale(tmp_path):
    folder = CacheFolder(str(tmp_path))
    staging = folder.path / f"staging-{psutil.Process().ppid()}-{'0' * 16}"
    staging.mkdir(parents=True)
    (staging / f"{ENTRY}.0.tmp").write_bytes(b"state")
    survey = folder.open()
    assert (survey.entries, survey.others_staged_bytes) == ({}, 4096)
    os.utime(staging, (0, 0))
    assert (folder.survey([]).others_staged_bytes, staging.exists()) == (0, False)


def test_an_entry_whose_deletion_failed_does_not_come_back(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("Windows does not delete an open file")

    folder = CacheFolder(str(tmp_path))
    folder.open()
    (folder.path / f"{ENTRY}.0").touch()
    assert list(folder.survey([]).entries) == [ENTRY]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse)
        folder.delete(ENTRY, Files(0, (0,)))
        assert folder.survey([]).entries == {}
    assert (folder.survey([]).entries, entry_files(folder.path)) == ({}, [])
