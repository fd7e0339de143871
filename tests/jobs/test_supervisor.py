import sqlite3
import stat
from pathlib import Path

import numpy as np
import pytest

from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.core.settings import Settings
from lasttoken.jobs import supervisor as supervisor_module
from lasttoken.jobs.key import ensure_admin_key
from lasttoken.jobs.supervisor import Supervisor
from lasttoken.jobs.table import JobTable
from lasttoken.pipelines.kinds import tokenize
from tests.support.admin import wait_for

NO_SERVER = "http://127.0.0.1:1"


@pytest.fixture
def supervisor(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    supervisor = Supervisor(Settings(data_dir=tmp_path))
    yield supervisor
    supervisor.stop()


def submit(supervisor, prefix):
    return supervisor.submit(tokenize, {"input_file": "a.txt", "model_id": "org/name", "output_prefix": prefix}).id


def ended(supervisor, job_id):
    return wait_for(lambda: (job := supervisor.table.get(job_id)).finished_at and job)


def test_a_worker_that_keeps_dying_fails_its_job_and_the_next_one_runs(supervisor, tmp_path, monkeypatch):
    (tmp_path / "python").write_text("#!/bin/sh\nsleep 100 &\nkill -9 $$\n")
    (tmp_path / "python").chmod(0o700)
    monkeypatch.setattr(supervisor_module.sys, "executable", str(tmp_path / "python"))
    first, second = submit(supervisor, "x"), submit(supervisor, "y")
    supervisor.start(NO_SERVER)
    assert "died 5 times without getting further. The last was killed by SIGKILL" in ended(supervisor, first).error
    assert ended(supervisor, second).finished_at > ended(supervisor, first).finished_at


def test_an_output_that_appears_while_queued_survives_the_job_and_its_resume(supervisor, tmp_path):
    job_id = submit(supervisor, "x")
    with pytest.raises(Conflict, match=f"in use by job {job_id}"):
        submit(supervisor, "x")
    (tmp_path / "x_0.pt").write_text("someone else's")
    supervisor.start(NO_SERVER)
    assert "x_0.pt exists already" in ended(supervisor, job_id).error
    with pytest.raises(Conflict, match=r"x_0\.pt exists already"):
        supervisor.resume(job_id)
    assert (tmp_path / "x_0.pt").read_text() == "someone else's"


def test_a_job_for_another_model_waits_for_that_models_server(supervisor):
    theirs = supervisor.table.add("collect", {}, "another/model", []).id
    ours = supervisor.table.add("tokenize", {}, None, []).id
    supervisor.start(NO_SERVER)
    assert ended(supervisor, ours).state == "failed"
    assert supervisor.table.get(theirs).state == "queued"


def test_the_table_takes_odd_numbers_and_respects_a_cancel(tmp_path):
    table = JobTable(tmp_path)
    job_id = table.add("tokenize", {}, None, [Path("x")]).id
    table.change(job_id, ["queued"], state="cancelled", report={"loss": float("nan"), "rows": np.int64(3)})
    assert table.change(job_id, ["running"], state="succeeded") is None
    job = JobTable(tmp_path).get(job_id)
    assert (job.state, job.report) == ("cancelled", {"loss": None, "rows": 3})


def test_a_newer_table_is_refused(tmp_path):
    JobTable(tmp_path)
    database = sqlite3.connect(tmp_path / "jobs.sqlite")
    assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    database.execute("PRAGMA user_version = 4")
    with pytest.raises(InvalidInput, match="format version 4"):
        JobTable(tmp_path)


def test_a_made_key_is_kept_for_its_owner_alone(tmp_path):
    key = ensure_admin_key(Settings(data_dir=tmp_path))
    assert len(key) > 32
    assert ensure_admin_key(Settings(data_dir=tmp_path)) == key
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.iterdir()] == [("admin.key", 0o600)]
    with pytest.raises(InvalidInput, match="must differ"):
        ensure_admin_key(Settings(data_dir=tmp_path, api_key=key))
