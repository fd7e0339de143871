import signal
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest

from lasttoken.core.errors import InvalidInput, NotFound
from lasttoken.review import recorder as recording
from lasttoken.review.recorder import Recorder
from lasttoken.review.traffic import DAY, RecordedAnswer, Traffic
from tests.support.admin import wait_for

WRITER = """
import itertools, pathlib, sys, time
from lasttoken.review.recorder import Recorder
from lasttoken.review.traffic import RecordedAnswer
recorder = Recorder(pathlib.Path(sys.argv[1]), keep=True)
for number in itertools.count():
    recorder.add(RecordedAnswer(f"{sys.argv[2]}{number}", "answer", "question", "answer", sys.argv[2], 1, "digest"))
    time.sleep(0.001)
"""


def record(number, **values):
    own = {"verifier": "quiz", "version": 1, "digest": "d", "accuracy": 0.8, "states": {4: np.full((2, 1024), number)}}
    return RecordedAnswer(f"ans_{number}", "answer", f"private question {number}", "private answer", **own | values)


def write(folder, records, **settings):
    recorder = Recorder(folder, **settings)
    for each in records:
        recorder.add(each)
    recorder.close()
    return recorder


def ids(folder):
    return [each.answer_id for each in Traffic(folder).recorded()]


def test_by_default_only_counts_are_kept(tmp_path):
    write(tmp_path, [record(1), record(2, reason="unsure")])
    traffic = Traffic(tmp_path)
    assert b"private" not in traffic.path.read_bytes()
    with traffic.opened() as database:
        assert tuple(database.execute("SELECT level, sum(asked), sum(answered) FROM counts").fetchone()) == (0.8, 2, 1)
    with pytest.raises(InvalidInput, match="serve with --record"):
        ids(tmp_path)


def test_a_record_is_kept_whole_and_private_until_it_is_deleted(tmp_path):
    write(tmp_path, [record(1, candidates=[{"text": "a", "score": np.float32(0.5)}]), record(2)], keep=True)
    traffic = Traffic(tmp_path)
    kept = traffic.details("ans_1")
    assert (kept["candidates"], kept["states"]["4"]) == ([{"text": "a", "score": 0.5}], [[1] * 1024] * 2)
    assert not (traffic.path.stat().st_mode | traffic.path.parent.stat().st_mode) & 0o077
    traffic.delete("ans_1")
    assert ids(tmp_path) == ["ans_2"] and b"private question 1" not in traffic.path.read_bytes()
    with pytest.raises(NotFound):
        traffic.delete("ans_1")


def test_the_oldest_go_by_size_and_age_and_the_limits_outlive_recording(tmp_path):
    write(tmp_path, map(record, range(400)), keep=True, max_mb=1, max_days=90)
    assert Traffic(tmp_path).path.stat().st_size <= 2**20
    kept = ids(tmp_path)
    assert 80 < len(kept) < 128 and kept[-1] == "ans_399"
    with Traffic(tmp_path).opened(to_write=True) as database:
        for id, days in ((kept[0], 100), (kept[1], 60)):
            database.execute("UPDATE answers SET time = ? WHERE id = ?", (time.time() - days * DAY, id))
    write(tmp_path, [record(400)])
    assert ids(tmp_path) == kept[1:]


def test_a_stuck_or_broken_disk_costs_records_and_no_request(tmp_path, monkeypatch):
    write(tmp_path, [record(0)], keep=True)
    monkeypatch.setattr(recording, "MAX_WAITING", 10)
    holder, recorder = sqlite3.connect(Traffic(tmp_path).path), Recorder(tmp_path, keep=True)
    holder.execute("BEGIN EXCLUSIVE")
    for number in range(1, 101):
        recorder.add(record(number))
    holder.close()
    recorder.close()
    assert recorder.dropped >= 80 and len(ids(tmp_path)) == 101 - recorder.dropped
    (tmp_path / "file").touch()
    assert write(tmp_path / "file", [record(1)], keep=True).dropped == 1


def test_replicas_share_the_file_and_a_kill_leaves_it_whole(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, name]) for name in "ab"]
    try:
        wait_for(lambda: min(Traffic(tmp_path).describe()["verifiers"].get(name, 0) for name in "ab") > 100)
    finally:
        for each in writers:
            each.send_signal(signal.SIGKILL)
            each.wait()
    kept = ids(tmp_path)
    with Traffic(tmp_path).opened() as database:
        assert database.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
        assert database.execute("SELECT sum(asked) FROM counts").fetchone()[0] == len(kept)
    for name in "ab":
        own = [each for each in kept if each[0] == name]
        assert own == [f"{name}{number}" for number in range(len(own))]
