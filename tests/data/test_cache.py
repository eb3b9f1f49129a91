import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from regraft.cli.app import app
from regraft.data.cache import Cache, Spool
from regraft.errors import SettingsError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(numbers, size=5000):
    return {b"%d" % number: random.Random(number).randbytes(size) for number in numbers}


def works(cache):
    """A cache may spend one visit finding out that it is damaged."""
    fresh = entries([-1, -2])
    for _ in range(2):
        cache.put(fresh)
    return cache.get(list(fresh)) == fresh


def test_the_least_recently_used_make_room(monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE_GB", "0.001")
    cache, favourite = Cache(), entries([0])
    for start in range(0, 600, 20):
        cache.put(entries(range(start, start + 20)))
        assert cache.get(list(favourite)) == favourite
        assert cache.usage()[1] < 1_100_000
    assert not cache.get(list(entries(range(1, 300))))
    assert cache.get(list(entries(range(560, 600)))) == entries(range(560, 600))


def test_a_limit_of_zero_stores_nothing_and_a_wrong_one_is_named(monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE_GB", "0")
    Cache().put(entries([1]))
    assert Cache().usage() == (0, 0)
    monkeypatch.setenv("REGRAFT_CACHE_GB", "lots")
    with pytest.raises(SettingsError, match="REGRAFT_CACHE_GB"):
        Cache()


def test_the_last_of_a_disk_is_left_for_the_model(monkeypatch, folder):
    Cache().put(entries([1]))
    disk = shutil.disk_usage(folder)._replace(total=10**12, free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    Cache().put(entries([2]))
    assert Cache().get([b"1", b"2"]) == entries([1])


def test_the_command_shows_and_clears_it(folder):
    def shown(*flags):
        return json.loads(CliRunner().invoke(app, ["cache", "--json", *flags]).stdout)

    assert shown()["entries"] == 0
    Cache().put(entries(range(7)))
    (folder / "notes.txt").write_text("mine")
    assert (shown()["entries"], shown()["bytes"]) == (7, Cache().path.stat().st_size)
    assert "7 entries" in CliRunner().invoke(app, ["cache"]).stdout
    assert shown("--clear")["bytes"] == 0
    assert os.listdir(folder) == ["notes.txt"]


@pytest.mark.parametrize("seed", range(40))
def test_damage_never_gives_a_wrong_value(seed):
    stored, dice, cache = entries(range(60), 300), random.Random(seed), Cache()
    cache.put(stored)
    content = bytearray(cache.path.read_bytes())
    for _ in range(12):  # a page keeps its structure at its two ends
        content[dice.randrange(0, len(content), 16384) + dice.randrange(-400, 120)] = dice.randrange(256)
    cache.path.write_bytes(content)
    assert cache.get(list(stored)).items() <= stored.items()
    cache.limit = 100_000
    cache.put(entries(range(100, 120)))
    assert cache.get(list(stored)).items() <= stored.items()


def test_a_file_that_is_not_a_cache_is_replaced(folder):
    folder.mkdir()
    Cache().path.write_bytes(b"junk" * 1000)
    assert works(Cache())
    Cache().clear()
    with closing(sqlite3.connect(Cache().path)) as database:
        database.execute("CREATE TABLE entries (other)")
    assert works(Cache())


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs permissions that bind")
def test_a_read_only_cache_is_still_read(folder):
    cache = Cache()
    cache.put(entries([1]))
    cache.path.chmod(0o444)
    folder.chmod(0o555)
    cache.put(entries([2]))
    assert cache.get([b"1", b"2"]) == entries([1])
    spool = Spool()
    assert spool.read(spool.append(b"pixels"), 6) == b"pixels"
    folder.chmod(0o755)


def test_a_cache_that_a_suspended_run_holds_is_waited_for_once(monkeypatch):
    monkeypatch.setattr("regraft.data.cache._PATIENCE_SECONDS", 0.01)
    cache = Cache()
    cache.put(entries([1]))
    with closing(sqlite3.connect(cache.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert cache.get([b"1"]) == {}
    assert cache.get([b"1"]) == {}
    assert Cache().get([b"1"]) == entries([1])


def test_processes_share_it():
    program = """if True:
        import sys
        from regraft.data.cache import Cache
        cache = Cache()
        for turn in range(30):
            values = {f"{owner} {turn}".encode(): f"{turn} {owner}".encode() * 999 for owner in (sys.argv[1], "all")}
            cache.put(values)
            assert cache.get(list(values)) == values
    """
    processes = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abc"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert Cache().usage()[0] == 4 * 30


def test_a_spool_leaves_no_file(folder):
    spool = Spool()
    starts = [spool.append(content) for content in (b"first", b"second")]
    assert (spool.read(starts[1], 6), spool.read(starts[0], 5)) == (b"second", b"first")
    del spool
    assert os.listdir(folder) == []
