import concurrent.futures
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from cegrpo import lease, paths
from cegrpo.run_folder import RunFolder

NAME = "run/.lease"
DEAD = json.dumps({"format": 1, "host": "gone", "pid": 7, "token": "t"}).encode()


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)


@pytest.fixture
def run(store):
    return f"{store.url}/run"


def test_a_live_holder_is_named_and_keeps_the_folder(place):
    with lease.held(place) as first:
        for _ in range(2):
            holder = f"in use by pid {os.getpid()} on host {socket.gethostname()}"
            with pytest.raises(lease.Taken, match=holder), lease.held(place):
                pass
        first.check()
    with lease.held(place) as second:
        second.check()


def test_a_lease_leaves_no_trace_and_does_not_stop_a_folder_from_opening(place):
    root = paths.locate(place).parents[1]
    with pytest.raises(KeyError), lease.held(place):
        RunFolder(place)
        raise KeyError
    assert paths.names(root) == []
    with lease.held(place):
        RunFolder(place).create({})
    assert paths.names(paths.locate(place)) == ["config.json", "format.json"]


def test_an_empty_folder_that_was_there_stays(tmp_path):
    with lease.held(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_killed_holder_does_not_block_a_disk(tmp_path):
    code = "import sys\nfrom cegrpo import lease\nwith lease.held(sys.argv[1]): input('held\\n')"
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(lease.Taken, match=f"pid {holder.pid} "), lease.held(tmp_path):
            pass
        holder.kill()
    with lease.held(tmp_path):
        assert json.loads((tmp_path / lease.FILE).read_bytes())["pid"] == os.getpid()


@pytest.mark.parametrize("left", [{}, {NAME: DEAD}], ids=["free", "lapsed"])
def test_of_newcomers_that_race_one_wins(store, run, monkeypatch, left):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.1)
    store.objects |= left
    start, end = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)

    def hold_back_until_all_three_write(method, name):
        if store.objects == left:
            start.wait()

    def newcomer(_):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lease.held(run))
                return "won"
            except lease.Taken:
                return "lost"
            finally:
                end.wait()

    store.before = hold_back_until_all_three_write
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(newcomer, range(3))) == ["lost", "lost", "won"]
    assert store.objects == {}


def test_a_holder_that_stalled_learns_of_its_loss_and_leaves_the_new_lease(store, run, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    with contextlib.ExitStack() as stack:
        stalled = stack.enter_context(lease.held(run))
        stalled.check()  # Nobody has come, so it goes on.
        with lease.held(run) as successor:
            with pytest.raises(lease.Taken, match="in use by"):
                stalled.check()
            stack.close()
            assert NAME in store.objects
            successor.check()


def test_checking_costs_no_request(store, run, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    with lease.held(run) as held:
        held.check()
    assert store.writes == [NAME]


def test_a_lost_reply_does_not_lose_the_lease(store, run, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    store.after = lambda method, name: 503 if len(store.writes) == 1 else None
    with lease.held(run) as held:
        held.check()
    assert store.objects == {}


def test_a_holder_that_cannot_renew_stops(store, run, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0)
    with lease.held(run) as held:
        store.before = lambda method, name: 403
        with pytest.raises(OSError, match="403"):
            held.check()


def test_a_lease_of_a_later_format_is_not_taken_over(store, run):
    store.objects[NAME] = b'{"format": 2}'
    with pytest.raises(lease.Taken, match="upgrade"), lease.held(run):
        pass
