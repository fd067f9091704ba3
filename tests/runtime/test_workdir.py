import contextlib
import os
import resource
import struct
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from cegrpo.report import results
from cegrpo.runtime import files, workdir
from cegrpo.runtime.errors import DataError, StorageError, UserError
from cegrpo.runtime.workdir import Workdir


def steps(folder):
    return [(row["stage"], row["step"]) for row in folder.metrics()]


def events(data):
    """Reads a TFRecord file, checking its sums."""
    from tensorboardX.proto.event_pb2 import Event

    while data:
        (size,) = struct.unpack_from("<Q", data)
        length, length_sum, event, event_sum = struct.unpack_from(f"<8sI{size}sI", data)
        for part, masked in ((length, length_sum), (event, event_sum)):
            crc = google_crc32c.value(part)
            assert masked == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
        yield Event.FromString(event)
        data = data[size + 16 :]


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_what_the_first_host_writes_the_others_read(place):
    first, other = Workdir(place), Workdir(place, writes=False)
    assert other.read_text("eval/a.txt") is None
    first.create({"seed": 1})
    assert [file.name for file in other.path.iterdir() if file.name == "eval"] == []
    first.write_text("eval/a.txt", "∠A\n")
    assert (other.path / "eval/a.txt").exists()  # Though the folder was listed a moment ago.
    assert other.read_text("eval/a.txt") == "∠A\n"
    assert Workdir(place).read_json("config.json") == {"seed": 1}


def test_the_other_hosts_write_nothing(place):
    folder = Workdir(place, writes=False)
    folder.create({})
    folder.add_to_summary("rl", {})
    folder.save_trees(1, [{}])
    with folder.metrics_log("rl", after=0) as log:
        log(1, {"loss": 1.0}, flush=True)
    assert files.names(folder.path.parent) == []


def test_a_folder_of_someone_elses_is_refused(place):
    files.write(files.locate(place) / "checkpoints/theirs", b"")
    with pytest.raises(UserError, match="would overwrite its checkpoints"):
        Workdir(place)


@pytest.mark.parametrize("path", ["s3://bucket/run", "https://example.invalid/a", "gcs://bucket/run", "gs://"])
def test_other_schemes_are_refused(store, path):
    with pytest.raises(UserError, match="a local path or gs://BUCKET/FOLDER"):
        Workdir(path)


def test_paths_are_read_as_they_are_typed(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert os.fspath(Workdir("runs/a").path) == f"{tmp_path}/runs/a"
    for spelling in ("gs://bucket/a/", "gs://bucket//a", Path("gs://bucket/a")):
        assert os.fspath(Workdir(spelling).path) == "gs://bucket/a"
    with pytest.raises(UserError, match="one of #"):
        Workdir("gs://bucket/run#2")


def test_a_folder_for_a_file_and_a_file_for_a_folder_are_storage_errors(tmp_path):
    folder = Workdir(tmp_path)
    (tmp_path / "summary.json").mkdir()
    (tmp_path / "eval").touch()
    with pytest.raises(StorageError, match=r"Cannot read .*summary\.json: Is a directory"):
        folder.summary()
    for name in ("summary.json", "eval/a.txt"):
        with pytest.raises(StorageError, match=f"Cannot write {tmp_path / name}"):
            folder.write_text(name, "")
    with pytest.raises(StorageError, match="Not a directory"):
        Workdir(tmp_path / "eval")
    assert files.names(folder.path) == ["eval", "summary.json"]


def test_a_damaged_row_is_named_and_only_a_log_may_end_in_half_a_row(tmp_path):
    folder, file = Workdir(tmp_path), tmp_path / "metrics.jsonl"
    file.write_text('{"stage": "rl", "step": 1}\n\n{"sta')
    assert steps(folder) == [("rl", 1)]
    with pytest.raises(DataError, match="damaged at line 3"):
        folder.read_json_lines("metrics.jsonl")
    for content, message in (('{"sta\n', "damaged at line 1"), ("{}\n", "no stage or no step")):
        file.write_text(content)
        with pytest.raises(DataError, match=message):
            folder.metrics()


def test_an_upload_ends_with_its_marker(store, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    files.upload_folder(tmp_path, files.locate(f"{store.url}/copy"), marker="b")
    assert store.writes == ["copy/a", "copy/c", "copy/b"]


def test_a_missing_bucket_and_a_refused_write_are_storage_errors(store):
    with pytest.raises(files.NotFound, match="bucket does not exist"):
        Workdir("gs://absent/run")
    store.before = lambda method, name: 403
    with pytest.raises(StorageError, match="Cannot use gs://bucket/run: 403"):
        Workdir(f"{store.url}/run").create({})


@pytest.mark.parametrize("content", [b"{", b"[1]", b"\xff"])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "format.json").write_bytes(content)
    with pytest.raises(UserError, match=r"format\.json is damaged"):
        Workdir(tmp_path)


def test_a_resumed_log_drops_the_rows_past_the_checkpoint(place):
    folder = Workdir(place)
    for stage, after, last in (("sft", 0, 2), ("rl", 0, 3), ("rl", 1, 2)):
        with folder.metrics_log(stage, after) as log:
            for step in range(after + 1, last + 1):
                log(step, {"loss": after + 0.5, "count": 3, "gap": np.inf})
    assert steps(folder) == [("sft", 1), ("sft", 2), ("rl", 1), ("rl", 2)]
    assert folder.metrics()[-1] == {"stage": "rl", "step": 2, "loss": 1.5, "count": 3, "gap": None}
    board = folder.path / "tensorboard/rl"
    version, purge, scalars = events(files.read(board / files.names(board)[-1]))
    assert version.file_version == "brain.Event:2"
    assert (purge.step, purge.session_log.status) == (2, purge.session_log.START)
    assert scalars.step == 2
    assert {value.tag: value.simple_value for value in scalars.summary.value} == {"loss": 1.5, "count": 3}


def test_a_bucket_gets_rows_when_asked_or_in_time_and_not_each_step(store, monkeypatch):
    folder = Workdir(f"{store.url}/run")
    monkeypatch.setattr(workdir, "UPLOAD_SECONDS", np.inf)
    with contextlib.suppress(InterruptedError), folder.metrics_log("rl", after=0) as log:
        for step in range(1, 51):
            log(step, {"loss": 0.0}, flush=step == 40)
        assert len(steps(folder)) == 40
        assert store.writes.count("run/metrics.jsonl") == 2
        monkeypatch.setattr(workdir, "UPLOAD_SECONDS", 0)
        log(51, {"loss": 0.0})
        monkeypatch.setattr(workdir, "UPLOAD_SECONDS", np.inf)
        log(52, {"loss": 0.0})
        raise InterruptedError  # After an error the folder may be another process's.
    assert len(steps(folder)) == 51


def test_a_row_that_a_full_disk_cut_short_harms_no_other(tmp_path):
    folder, file = Workdir(tmp_path), tmp_path / "metrics.jsonl"
    with folder.metrics_log("rl", after=0) as log:
        log(1, {"loss": 1.0})
        with pytest.raises(StorageError, match=r"metrics\.jsonl"), files_limited_to(file.stat().st_size + 9):
            log(2, {"loss": 1.0})
        cut = file.read_bytes()
        assert not cut.endswith(b"\n")
        assert steps(folder) == [("rl", 1)]
        log(3, {"loss": 1.0})
    assert steps(folder) == [("rl", 1), ("rl", 2), ("rl", 3)]
    file.write_bytes(cut)
    with folder.metrics_log("rl", after=1) as log:
        log(2, {"loss": 1.0})
    assert steps(folder) == [("rl", 1), ("rl", 2)]


def test_a_whole_last_row_counts_without_its_newline(tmp_path):
    folder = Workdir(tmp_path)
    (tmp_path / "metrics.jsonl").write_bytes(b'{"stage": "rl", "step": 1}\r\n\r{"stage": "rl", "step": 2}')
    assert steps(folder) == [("rl", 1), ("rl", 2)]


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    folder = Workdir(tmp_path)
    folder.write_text("summary.json", "{}")
    with pytest.raises(StorageError, match=r"summary\.json: File too large"), files_limited_to(10):
        folder.write_text("summary.json", " " * 100)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"summary.json": "{}"}


def test_the_report_is_written_to_a_bucket(store):
    folder = Workdir(f"{store.url}/run")
    folder.add_to_summary("base", {"problems": 4, "accuracy": 0.25, "valid": 1, "reward": 0})
    results.write(folder)
    assert b"25.0%" in store.objects["run/results.md"]
    assert store.objects["run/results.png"].startswith(b"\x89PNG")
