"""The library's routes, on a server whose jobs are run by hand."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from lasttoken import StateStore, relabel
from lasttoken.cli import app
from lasttoken.core.errors import Conflict
from lasttoken.jobs.data_dir import holding
from lasttoken.jobs.time_left import Pace
from lasttoken.review.traffic import RecordedAnswer, Traffic, new_answer_id
from lasttoken.store import pages as state_pages
from lasttoken.store import states
from lasttoken.store.writer import StoreWriter
from lasttoken.verifier.versions import Verifiers
from tests.jobs.library import ODD, ROWS, as_admin, correct, finish, names, quoted, refusal, serving, submit
from tests.support.stores import as_version_1, sample, write_store


def test_each_kind_is_listed_inspected_and_deleted(http, data):
    assert names(http) == [[ODD], ["runs/store"], ["judge"]]
    store = http.get("/library/stores/runs/store").json()
    assert [store[key] for key in ("rows", "right", "wrong", "has_greedy", "next")] == [ROWS, 14, 15, True, None]
    assert http.get(f"/library/files/{quoted(ODD)}").json()["start"].startswith("id,label")
    assert http.get("/library/verifiers/judge").json()["about"]["layer"] == 4
    assert http.get("/library?contains=STO&limit=1").json()["files"] == []
    for route in (f"files/{quoted(ODD)}", "stores/runs/store", "verifiers/judge"):
        assert [http.delete(f"/library/{route}").status_code for _ in range(2)] == [204, 404]
        assert http.get(f"/library/{route}").status_code == 404
    assert names(http) == [[], [], []]
    assert list(data.rglob("*.f32")) == []


def test_only_whole_things_inside_the_data_directory_are_deleted(http, data, tmp_path):
    outside = write_store(tmp_path / "outside", [sample(0, "a", 1)], {4: np.ones((1, 2))})
    (data / "door").symlink_to(outside)
    before = sorted(tmp_path.rglob("*.f32"))
    for route, expected in [
        ("files/runs/store/rows.jsonl", "409 runs/store/rows.jsonl is part of the store runs/store"),
        ("files/runs/store", "409 runs/store is a store"),
        ("stores/runs/store/greedy", "409 runs/store/greedy is part of the store"),
        ("files/runs", "409 runs holds runs/store"),
        ("files/verifiers", "409 verifiers holds judge"),
        ("files/verifiers/judge/verifier.safetensors", "409"),
        ("stores/in", "404"),
        ("stores/door", "422"),
        ("files/door/rows.jsonl", "422"),
        ("files/%2E%2E%2Foutside", "422"),
        ("verifiers/%2E%2E%2Fin", "404"),
        ("files/", "422"),
        ("files/jobs", "422 jobs is the server's own"),
        ("folders/in", "422"),
    ]:
        assert refusal(http.delete(f"/library/{route}")).startswith(expected), route
    assert [http.delete(f"/library/files/{name}").status_code for name in ("door", "in")] == [204, 204]
    assert sorted(tmp_path.rglob("*.f32")) == before


def test_forms_get_names_to_pick_and_reports_open_as_pages(http, data):
    (data / "verifiers/judge/report.html").write_text("<h1>Report</h1>")
    found = http.get("/library/names").json()
    assert [found[key] for key in ("files", "folders", "stores", "verifiers")] == [
        [ODD],
        ["in"],
        ["runs/store"],
        ["judge"],
    ]
    page = http.get(f"/reports/{found['reports'][0]}")
    assert (page.text, page.headers["content-type"][:9]) == ("<h1>Report</h1>", "text/html")
    assert page.headers["content-security-policy"].startswith("sandbox; default-src 'none'")
    assert http.get(f"/reports/{quoted(ODD)}").status_code == 404
    form = http.get(f"{http.url}/openapi.json").json()["paths"]["/admin/jobs/relabel"]["post"]["requestBody"]
    assert form["content"]["application/json"]["schema"]["properties"]["store"]["pick"] == "stores"


def test_a_search_counts_all_its_matches_and_can_keep_to_answers(http):
    def count(**query):
        page = http.get("/library/stores/runs/store", params=query | {"limit": 1}).json()
        return page["count"], page["counted_to"]

    assert [count(), count(contains="text 2"), count(contains="/", within="answers")] == [
        (ROWS, None),
        (11, None),
        (0, None),
    ]


def test_a_verifiers_versions_are_listed_promoted_and_deleted_with_it(http, data):
    shelf = Verifiers(data / "verifiers")
    shelf.versions("judge").add(replace(shelf.get("judge"), layer=2), {"report.html": b"second"})

    def live():
        details = http.get("/library/verifiers/judge").json()
        return details["version"], details["layer"], [each["live"] for each in details["versions"]]

    def promote(version):
        return http.post("/library/verifiers/judge/promote", json={"version": version})

    assert (live(), http.get("/library").json()["verifiers"][0]["newest_version"]) == ((1, 4, [True, False]), 2)
    assert (promote(2).json(), live()) == ({"version": 2, "withdrawn": []}, (2, 2, [False, True]))
    assert http.get("/reports/verifiers/judge/report.html").text == "second"
    assert refusal(promote(3)) == "404 The verifier judge has no version 3; there are: 1, 2"
    CliRunner().invoke(app, ["promote", "judge", "1", "--data-dir", str(data)], catch_exceptions=False)
    assert (live(), names(http)[0]) == ((1, 4, [True, False]), [ODD])
    assert "All its 2 versions go with it." in http.get("/library/deletion/verifiers/judge").json()["dependents"]
    http.delete("/library/verifiers/judge")
    assert list((data / "verifiers").iterdir()) == []


def test_recorded_traffic_is_listed_and_no_file_route_reaches_it(http, data):
    assert http.get("/library").json()["traffic"] is None
    record = RecordedAnswer(new_answer_id(), "generate", "A private prompt", "An answer")
    Traffic(data).write([], [record.row()], None)
    assert (http.get("/library").json()["traffic"]["answers"], names(http)[0]) == (1, [ODD])
    assert http.get("/files/traffic/traffic.sqlite").status_code == 422
    assert "holds the recorded traffic" in refusal(http.delete("/library/files/traffic"))


def test_damaged_things_are_listed_with_the_cause_and_can_go(http, data):
    (data / "runs/store/manifest.json").write_text("{")
    (data / "verifiers/judge/verifier.safetensors").write_text("no")
    listing = http.get("/library").json()
    assert listing["stores"][0]["error"].startswith("runs/store/manifest.json is not")
    assert listing["verifiers"][0]["error"].startswith("verifiers/judge/verifier.safetensors is not")
    assert {http.delete(f"/library/{name}").status_code for name in ("stores/runs/store", "verifiers/judge")} == {204}


def test_what_a_job_or_a_command_is_using_stays(http, data):
    job_id, correction = submit(http), {"identity": "any", "row": 0, "label": 1}
    for response in (
        http.delete("/library/stores/runs/store"),
        http.delete("/library/files/in"),
        http.patch("/library/stores/runs/store", json=correction),
    ):
        assert response.status_code == 409 and f"in use by job {job_id}" in response.text
    assert refusal(http.delete(f"/jobs/{job_id}")) == f"409 Job {job_id} is queued: cancel it first"
    http.post(f"/jobs/{job_id}/cancel")
    with StoreWriter(data / "runs/store", {}, resume=True):
        assert refusal(http.delete("/library/stores/runs/store")) == "409 Another run is reading or writing runs/store"
    assert [http.delete(route).status_code for route in ("/library/stores/runs/store", f"/jobs/{job_id}")] == [204, 204]
    assert http.get("/jobs").json()["jobs"] == [] and list((data / "jobs").glob("*.log")) == []


def test_a_job_never_serves_anothers_output(http, data):
    first = finish(data, submit(http))
    correct(http, "new", row=1, label=0).raise_for_status()
    assert http.get(f"/jobs/{first}/download").status_code == 200
    second = finish(data, submit(http, overwrite=True))
    assert refusal(http.get(f"/jobs/{first}/download")) == f"409 new has been replaced by job {second}"
    assert [job["replaced_by"] for job in http.get("/jobs").json()["jobs"]] == [None, second]

    relabel(store=data / "runs/store", output=data / "new", grading="exact", overwrite=True)
    assert refusal(http.get(f"/jobs/{second}/download")).startswith("409 new has been replaced since")
    http.delete("/library/stores/new")
    finish(data, submit(http))
    assert refusal(http.get(f"/jobs/{second}/download")).startswith("404 new has been deleted")


def test_a_data_directory_names_no_place_and_can_be_moved(data, tmp_path):
    (data / "bad.csv").write_text("id,label\nnone,1\n")
    with serving(data) as http:
        done, failed = (
            finish(data, submit(as_admin(http))),
            finish(data, submit(http, output="b", labels_file="bad.csv")),
        )
        assert http.get(f"/jobs/{failed}").json()["error"].startswith("bad.csv, line 2: runs/store has no row")
        again = http.post("/jobs/relabel", json={"store": "new", "output": "runs/store", "grading": "exact"})
        assert refusal(again).startswith("409 runs/store exists already")
    assert [path for path in data.rglob("*") if path.is_file() and os.fsencode(tmp_path) in path.read_bytes()] == []
    moved = shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(data)
    with serving(moved) as http:
        assert as_admin(http).get(f"/jobs/{done}/download").status_code == 200


def test_a_table_of_version_1_learns_which_outputs_were_replaced(data):
    with serving(data) as http:
        first, second = finish(data, submit(as_admin(http))), finish(data, submit(http, overwrite=True))
    with sqlite3.connect(data / "jobs/jobs.sqlite") as database:
        new = ("$.output_state", "$.output_notice", "$.replaced_by", "$.output_stamps")
        database.execute("UPDATE jobs SET claims = ?, job = json_remove(job, ?, ?, ?, ?)", ('["/old/new"]', *new))
        database.execute("PRAGMA user_version = 1")
    with serving(data) as http:
        assert as_admin(http).get(f"/jobs/{first}").json()["replaced_by"] == second
        assert http.get(f"/jobs/{second}/download").status_code == 200


@pytest.mark.parametrize("version", [1, 2])
def test_pages_searches_and_corrections(http, data, monkeypatch, version):
    for module in (states, state_pages):
        monkeypatch.setattr(module, "MARK_EVERY", 4)
    monkeypatch.setattr(state_pages, "_BLOCK_BYTES", 500)
    relabel(store=data / "runs/store", output=data / "new", labels_file=data / ODD)
    if version == 1:
        as_version_1(data / "new")

    def rows(**query):
        page = http.get("/library/stores/new", params=query).json()
        assert all(each["text"] == f"text {each['row']}" for each in page["samples"])
        return [each["row"] for each in page["samples"]], page["next"]

    for offset in range(ROWS - 2):
        assert rows(offset=offset, limit=2) == ([offset, offset + 1], offset + 2)
    assert (rows(offset=29), rows(offset=99)) == (([29], None), ([], None))
    assert (rows(label="right", contains="TEXT 2"), rows(label="cut_off")) == (([21, 23, 25, 27], None), ([29], None))

    assert correct(http, "new", row=21, id="21/text 21", label=0).json()["corrected"]
    assert (rows(label="corrected")[0], StateStore(data / "new").labels[21]) == ([21], 0)
    assert json.loads((data / "new/manifest.json").read_text())["right"] == (14 if version == 2 else None)
    for body, status in [({"row": 29}, 422), ({"row": 30}, 404), ({"row": 1, "id": "other"}, 409), ({"row": -1}, 422)]:
        assert correct(http, "new", **body, label=1).status_code == status


def test_a_second_server_and_a_read_only_directory_are_refused(tmp_path):
    with holding(tmp_path), pytest.raises(Conflict, match=rf"Another server \(process {os.getpid()}\).*--data-dir"):
        holding(tmp_path).__enter__()
    with holding(tmp_path):
        pass
    read_only = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*read_only, "true"], capture_output=True).returncode:
        pytest.skip("This system lets no test mount a read-only disk")
    command = [*read_only, sys.executable, "-m", "lasttoken", "serve", "--port", "0", "--data-dir", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and ended.stderr.startswith(f"Error: The data directory {tmp_path} cannot be written")


def test_the_time_left_is_steady_or_absent():
    pace, ends = Pace(), []
    pace.advance(0, 0, 2400, "samples")
    for batch in range(75):  # eight at once, every 8 seconds, after a slow start
        now = 12 + 8 * (batch // 8) + batch % 8 / 10
        if (left := pace.advance(now, 32 * (batch + 1), 2400, "samples").seconds_left) is not None:
            ends.append(now + left)
    assert all(abs(end - now) < 0.25 * now for end in ends)
    for second in range(20):
        left = pace.advance(100 + second, second, 60, "steps").seconds_left
        assert left == (pytest.approx(60 - second) if second > 5 else None)
