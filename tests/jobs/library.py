"""A small data directory, and a server on it whose jobs are run by hand."""

import numpy as np

from lasttoken import Settings
from lasttoken.jobs.table import JobTable
from lasttoken.jobs.worker import run_job
from tests.server.serving import served
from tests.support.random_verifier import write_verifier
from tests.support.stores import ORIGIN, sample, write_store

ROWS = 30
ODD = "in/<b> #1 100% é?.csv"


def fill(data):
    samples = [sample(row, f"text {row}", row % 2, references=["0"], hit_cap=int(row == 29)) for row in range(ROWS)]
    write_store(data / "runs/store", samples, {4: np.ones((ROWS, 2))})
    write_store(data / "runs/store/greedy", samples[:1], {4: np.ones((1, 2))})
    write_verifier(data / "verifiers/judge", ORIGIN | {"hidden": [[1, 1]]})
    (data / "in").mkdir()
    (data / ODD).write_text("id,label\n0/text 0,1\n")
    return data


def serving(data):
    return served(Settings(data_dir=data, admin_key="key"))


def as_admin(http):
    http.headers["Authorization"], http.base_url = "Bearer key", f"{http.url}/admin"
    return http


def names(http):
    listing = http.get("/library").json()
    return [[entry["name"] for entry in listing[kind]] for kind in ("files", "stores", "verifiers")]


def refusal(response):
    return f"{response.status_code} {response.json()['error']}"


def submit(http, **changes):
    settings = {"store": "runs/store", "output": "new", "labels_file": ODD} | changes
    return http.post("/jobs/relabel", json=settings).raise_for_status().json()["id"]


def finish(data, job_id, url=""):
    table = JobTable(data / "jobs")
    table.change(job_id, ["queued"], state="running")
    outcome = run_job(job_id, url, Settings(data_dir=data))
    table.change(job_id, ["running"], **outcome, finished_at=table.get(job_id).started_at)
    return job_id


def correct(http, name, **correction):
    identity = http.get(f"/library/stores/{name}").json()["identity"]
    return http.patch(f"/library/stores/{name}", json={"identity": identity} | correction)


def quoted(name):
    return "".join(f"%{byte:02X}" for byte in name.encode())
