import concurrent.futures
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from cegrpo.runtime import files, lock
from cegrpo.runtime.errors import DataError, StorageError
from cegrpo.runtime.workdir import Workdir

NAME = "run/.lease"
DEAD = json.dumps({"format": 1, "host": "gone", "pid": 7, "token": "t"}).encode()


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)


@pytest.fixture
def run(store):
    return f"{store.url}/run"


def test_a_live_holder_is_named_and_keeps_the_folder(place):
    with lock.held(place) as first:
        for _ in range(2):
            holder = f"in use by pid {os.getpid()} on host {socket.gethostname()}"
            with pytest.raises(lock.Locked, match=holder), lock.held(place):
                pass
        first.check()
    with lock.held(place) as second:
        second.check()


def test_a_lease_leaves_no_trace_and_does_not_stop_a_folder_from_opening(place):
    root = files.locate(place).parents[1]
    with pytest.raises(KeyError), lock.held(place):
        Workdir(place)
        raise KeyError
    assert files.names(root) == []
    with lock.held(place):
        Workdir(place).create({})
    assert files.names(files.locate(place)) == ["config.json", "format.json"]


def test_an_empty_folder_that_was_there_stays(tmp_path):
    with lock.held(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_killed_holder_does_not_block_a_disk(tmp_path):
    code = "import sys\nfrom cegrpo.runtime import lock\nwith lock.held(sys.argv[1]): input('held\\n')"
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(lock.Locked, match=f"pid {holder.pid} "), lock.held(tmp_path):
            pass
        holder.kill()
    with lock.held(tmp_path):
        assert json.loads((tmp_path / lock.FILE).read_bytes())["pid"] == os.getpid()


@pytest.mark.parametrize("left", [{}, {NAME: DEAD}], ids=["free", "lapsed"])
def test_of_newcomers_that_race_one_wins(store, run, monkeypatch, left):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0.1)
    store.objects |= left
    start, end = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)

    def hold_back_until_all_three_write(method, name):
        if store.objects == left:
            start.wait()

    def newcomer(_):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock.held(run))
                return "won"
            except lock.Locked:
                return "lost"
            finally:
                end.wait()

    store.before = hold_back_until_all_three_write
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(newcomer, range(3))) == ["lost", "lost", "won"]
    assert store.objects == {}


def test_a_holder_that_stalled_learns_of_its_loss_and_leaves_the_new_lease(store, run, monkeypatch):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1000)
    with contextlib.ExitStack() as stack:
        stalled = stack.enter_context(lock.held(run))
        stalled.check()  # Nobody has come, so it goes on.
        with lock.held(run) as successor:
            with pytest.raises(lock.Locked, match="in use by"):
                stalled.check()
            stack.close()
            assert NAME in store.objects
            successor.check()


def test_checking_costs_no_request(store, run, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1000)
    with lock.held(run) as held:
        held.check()
    assert store.writes == [NAME]


def test_a_lost_reply_does_not_lose_the_lease(store, run, monkeypatch):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1000)
    store.after = lambda method, name: 503 if len(store.writes) == 1 else None
    with lock.held(run) as held:
        held.check()
    assert store.objects == {}


def test_a_holder_that_cannot_renew_stops(store, run, monkeypatch):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0)
    with lock.held(run) as held:
        store.before = lambda method, name: 403
        with pytest.raises(StorageError, match="403"):
            held.check()


def test_a_lease_of_a_later_format_is_not_taken_over(store, run):
    store.objects[NAME] = b'{"format": 2}'
    with pytest.raises(DataError, match="upgrade"), lock.held(run):
        pass
    assert store.objects[NAME] == b'{"format": 2}'


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_heartbeat_that_finds_the_lease_taken_leaves_the_report_to_check(store, run):
    with lock.held(run) as held:
        with files.blob(files.locate(run) / lock.FILE) as blob:
            blob.upload_from_string(DEAD)
        with pytest.raises(lock.Locked, match="pid 7 on host gone"):
            for _ in range(6000):
                held.check()
                time.sleep(0.01)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file/run"):
        with pytest.raises(StorageError, match=f"Cannot write {folder}"), lock.held(folder):
            pass
