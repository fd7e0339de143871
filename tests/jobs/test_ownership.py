"""No route, job or command loses a file that its user did not name."""

import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

from lasttoken import StateStore, evaluate_verifier, relabel, tokenize
from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.jobs.data_dir import holding
from lasttoken.jobs.table import JobTable
from lasttoken.pipelines.context import Watcher
from lasttoken.store.writer import StoreWriter
from tests.jobs import random_changes
from tests.jobs.library import ODD, as_admin, correct, finish, names, quoted, refusal, serving, submit
from tests.support.corpora import small_tokenizer
from tests.support.stores import planted, sample, write_store


def stopped(http, data, **settings):
    job_id = submit(http, **settings)
    JobTable(data / "jobs").change(job_id, ["queued"], state="cancelled", started_at="2026-01-01T00:00:00Z")
    return job_id


def test_a_users_files_in_a_stores_or_a_verifiers_folder_are_listed_and_outlive_it(http, data):
    http.put("/files/quiz/quiz.csv", content=b"mine")
    write_store(data / "quiz", [sample(0, "a", 1)], {4: np.ones((1, 2))})
    own = ["quiz/quiz.csv", "runs/store/notes/a.txt", "verifiers/judge/notes.txt"]
    assert {http.put(f"/files/{name}", content=b"mine").status_code for name in own[1:]} == {201}
    assert names(http)[0] == [ODD, *own]
    assert http.get("/library/deletion/stores/quiz").json()["kept"] == own[:1]
    for route in ("stores/quiz", "stores/runs/store", "verifiers/judge"):
        assert http.delete(f"/library/{route}").status_code == 204
    assert names(http) == [[ODD, *own], [], []]
    left = [path for path in data.rglob("*") if path.is_file() and path.parent.name not in ("jobs", "in")]
    assert [path.read_bytes() for path in left] == [b"mine"] * 3


@pytest.mark.parametrize(
    "name",
    [
        *("runs/store/rows.jsonl", "runs/store/skipped.jsonl", "runs/store/layer_9.f32", "runs/store/greedy/new.txt"),
        *("verifiers/judge/verifier.safetensors", "verifiers/judge/report.json", "verifiers/judge/versions/1/a"),
    ],
)
def test_no_upload_lands_on_a_part(http, name):
    assert " is part of the " in refusal(http.put(f"/files/{name}?overwrite=true", content=b"x"))


def test_no_job_or_command_writes_over_a_part_or_another_kind_of_thing(http, data):
    settings = {"store": "runs/store", "grading": "exact", "overwrite": True}
    for output in ("verifiers/judge", "verifiers/judge/checkpoints", "runs/store/greedy"):
        assert http.post("/jobs/relabel", json=settings | {"output": output}).status_code == 409
        with pytest.raises(Conflict, match=r"is a verifier|is part of"):
            relabel(**settings | {"store": data / "runs/store", "output": data / output})
    with pytest.raises(InvalidInput, match="the server's own"):
        relabel(**settings | {"store": data / "runs/store", "output": data / "jobs"})
    http.put("/files/verifiers/new/report.json", content=b"mine")
    assert "is in the way" in refusal(http.post("/jobs/train-verifier", json={"store": "runs/store", "name": "new"}))
    assert "starts with a dot" in refusal(http.put("/files/.new.tmp/a", content=b"x"))


def test_a_queued_jobs_input_is_replaced_by_no_upload_job_or_command(http, data):
    job_id = submit(http)
    in_place = {"store": "runs/store", "output": "runs/store", "grading": "exact", "overwrite": True}
    for response in (
        http.put(f"/files/{quoted(ODD)}?overwrite=true", content=b"x"),
        http.post("/jobs/relabel", json=in_place),
    ):
        assert f"is in use by job {job_id}" in refusal(response)
    with pytest.raises(Conflict, match=job_id):
        relabel(**in_place | {"store": data / "runs/store", "output": data / "runs/store"})
    assert http.get(f"/jobs/{finish(data, job_id)}").json()["state"] == "succeeded"


def test_a_correction_names_the_store_that_it_was_read_from(http, data):
    before = http.get("/library/stores/runs/store").json()
    others = [sample(row, "other", 1, id=before["samples"][row]["id"]) for row in range(2)]
    write_store(data / "runs/store", others, {4: np.ones((2, 2))})
    correction = {"row": 1, "id": others[1].id, "label": 0}
    assert refusal(http.patch("/library/stores/runs/store", json=correction)).startswith("422 identity")
    assert "has been replaced" in refusal(correct(http, "runs/store", **correction, identity=before["identity"]))
    assert StateStore(data / "runs/store").labels.tolist() == [1, 1]


def test_a_job_resumes_on_a_mended_file_and_a_refusal_changes_nothing(http, data):
    job_id, original = stopped(http, data), (data / ODD).read_bytes()
    http.put("/files/mended.csv", content=b"id,label\n1/text 1,0\n")
    for changes in ({"labels_file": "absent.csv"}, {"output": "other"}, ["labels_file"]):
        assert http.post(f"/jobs/{job_id}/resume", json=changes).status_code == 422
    assert http.get(f"/jobs/{job_id}").json()["resumable"]
    job = http.post(f"/jobs/{job_id}/resume", json={"labels_file": "mended.csv"}).json()
    assert sorted(job["inputs"]) == ["mended.csv", "runs/store"]
    finish(data, job_id)
    assert (StateStore(data / "new").labels[1], (data / ODD).read_bytes()) == (0, original)
    assert http.post(f"/jobs/{job_id}/resume").status_code == 409


def test_a_stopped_job_stays_as_long_as_its_unfinished_store(http, data):
    job_id = stopped(http, data)
    shutil.copytree(data / "runs/store", data / "new")
    with StoreWriter(data / "new", {}, resume=True) as writer:
        writer.commit(complete=False)
    assert http.get("/library/stores/new").json()["job"] == job_id
    assert "resume the job, or delete the store first" in refusal(http.delete(f"/jobs/{job_id}"))
    assert [http.delete(route).status_code for route in ("/library/stores/new", f"/jobs/{job_id}")] == [204, 204]


def test_what_a_command_reads_cannot_be_deleted_or_replaced(http, data):
    write_store(data / "big", *planted(groups=40, width=2)[:2])
    seen = []

    class Meanwhile(Watcher):
        def progress(self, *_):
            if not seen:
                seen.extend(http.delete(f"/library/{name}").status_code for name in ("stores/big", "verifiers/judge"))
                with pytest.raises(Conflict, match="Another run"):
                    StoreWriter(data / "big", {})
                with pytest.raises(Conflict, match="Another run"):
                    relabel(store=data / "runs/store", output=data / "big", grading="exact", overwrite=True)

    evaluate_verifier(store=data / "big", verifiers="judge", data_dir=data, watcher=Meanwhile())
    assert (seen, http.delete("/library/stores/big").status_code) == ([409, 409], 204)


def test_the_question_before_deleting_says_what_depends_on_it(http, data):
    done, halted = finish(data, submit(http)), stopped(http, data, output="b")
    asked = http.get("/library/deletion/stores/runs/store").json()
    assert (asked["refusal"], asked["dependents"]) == (
        None,
        [
            f"Job {halted} (relabel) has stopped, and cannot be resumed without it.",
            f"Job {done} (relabel) made new from it. That stays, and cannot be made again.",
        ],
    )
    assert "holds runs/store" in http.get("/library/deletion/files/runs").json()["refusal"]
    assert http.get("/library/deletion/files/in").json()["files"] == 1
    assert names(http) == [[ODD], ["new", "runs/store"], ["judge"]]


def test_all_that_is_written_is_for_its_owner_alone(tmp_path):
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    data, old = tmp_path / "new/data", os.umask(0o022)
    try:
        with holding(data), serving(data) as http:
            as_admin(http).put("/files/in/labels.csv", content=b"id,label\n0/a,0\n")
            write_store(data / "runs/store", [sample(0, "a", 1)], {4: np.ones((1, 2))})
            http.post(f"/jobs/{submit(http, output='c', labels_file='in/labels.csv')}/cancel")
            finish(data, submit(http, labels_file="in/labels.csv"))
            corpus = {"input_file": data / "in/labels.csv", "model_id": str(tmp_path / "tokenizer")}
            tokenize(**corpus, output_prefix=data / "tokens/a", format="packed")
            assert [path for path in (tmp_path / "new").rglob("*") if path.stat().st_mode & 0o077] == []
    finally:
        os.umask(old)


@pytest.mark.parametrize(("before", "after"), [(0o755, 0o700), (0o750, 0o750), (0o1777, 0o1777)])
def test_an_open_data_directory_is_closed_unless_it_was_shared_on_purpose(tmp_path, before, after):
    tmp_path.chmod(before)
    with holding(tmp_path):
        assert stat.S_IMODE(tmp_path.stat().st_mode) == after


def test_random_uploads_jobs_corrections_deletions_and_kills_change_only_what_they_name(tmp_path):
    ran = subprocess.run(
        [sys.executable, "-m", random_changes.__name__, tmp_path, "1", "2", "3"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
