"""The admin routes of one real server, on a small disk of its own where the system allows that."""

import hashlib
import io
import json
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

from tests.support.admin import AdminClient, is_gone, wait_for
from tests.support.corpora import DELIMITER, prose, wrapped
from tests.support.servers import serve
from tests.support.stores import sample, write_store

API_KEY = "inference-key"
DISK_BYTES = 24 * 2**20
DOCUMENTS = [prose(seed, 30) for seed in range(12)]
ON_A_SMALL_DISK = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={DISK_BYTES} none "$0" && exec "$@"']


@pytest.fixture(scope="module")
def admin(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    try:
        has_small_disk = not subprocess.run([*ON_A_SMALL_DISK, folder, "true"], capture_output=True).returncode
    except FileNotFoundError:
        has_small_disk = False
    keys = {"LASTTOKEN_API_KEY": API_KEY, "LASTTOKEN_ADMIN_KEY": ""}
    launcher = [*ON_A_SMALL_DISK, folder] if has_small_disk else []
    with serve(
        "--model", tiny_llama, "--kernels", "torch", "--data-dir", folder, env=keys, launcher=launcher
    ) as server:
        data_dir = Path(f"/proc/{server.process.pid}/root{folder}") if has_small_disk else folder
        with AdminClient(server, (data_dir / "admin.key").read_text().strip()) as client:
            client.data_dir, client.has_small_disk = data_dir, has_small_disk
            client.put("/files/corpus.txt", content=DELIMITER.join(DOCUMENTS)).raise_for_status()
            yield client


@pytest.fixture
def settings(tiny_llama):
    return {"input_file": "corpus.txt", "model_id": str(tiny_llama), "chunk_size": 4}


def test_no_route_opens_without_the_admin_key(admin):
    paths = httpx.get(f"{admin.server.url}/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/admin")]
    assert len(routes) >= 9
    for headers in ({}, {"Authorization": f"Bearer {API_KEY}"}, {"Authorization": "Bearer é".encode()}):
        with httpx.Client(base_url=admin.server.url, headers=headers) as stranger:
            assert {stranger.request(method, path, content="{").status_code for method, path in routes} == {401}


def test_a_job_from_a_full_disk_to_its_download(admin, settings, tiny_llama):
    from transformers import AutoTokenizer

    queued = admin.post("/jobs/tokenize", json=settings | {"output_prefix": "out/data", "check_space": False})
    assert (queued.status_code, queued.json()["state"]) == (202, "queued")
    job_id = queued.json()["id"]
    if admin.has_small_disk:
        admin.wait_until(job_id, lambda job: job["started_at"])
        with (admin.data_dir / "filler").open("wb", buffering=0) as filler:
            filler.write(bytes(DISK_BYTES))
        failed = admin.ended(job_id)
        assert (failed["state"], failed["error"][:16]) == ("failed", "The disk is full")
        assert admin.put("/files/more", content=iter([bytes(2**21)])).status_code == 413
        (admin.data_dir / "filler").unlink()
        assert admin.post(f"/jobs/{job_id}/resume").status_code == 202

    job = admin.ended(job_id)
    assert (job["state"], job["error"], job["report"]["documents"]) == ("succeeded", None, 12)
    assert job["outputs"] == [*(f"out/data_{index}.pt" for index in range(3)), "out/data.manifest.json"]
    assert job["progress"]["done"] == job["progress"]["total"] > 0
    assert "Succeeded" in admin.get(f"/jobs/{job_id}/logs").text

    archive = zipfile.ZipFile(io.BytesIO(admin.get(f"/jobs/{job_id}/download").content))
    assert archive.read("data_2.pt") == admin.get("/files/out/data_2.pt").content
    labels = torch.load(io.BytesIO(archive.read("data_2.pt")), weights_only=True)["labels"][-1]
    assert labels[labels >= 0].tolist() == wrapped(AutoTokenizer.from_pretrained(tiny_llama), DOCUMENTS[-1])
    assert admin.post("/jobs/tokenize", json=job["settings"]).status_code == 409
    assert {admin.post(f"/jobs/{job_id}/{action}").status_code for action in ("cancel", "resume")} == {409}


def test_deleting_a_store_frees_a_full_disk(admin):
    if not admin.has_small_disk:
        pytest.skip("This system lets no test mount a small disk")
    write_store(admin.data_dir / "source", [sample(0, "a", 1, references=["a"])], {4: np.ones((1, 2**18))})
    job = admin.ended(admin.submit("relabel", store="source", output="copy", grading="exact"))
    with (admin.data_dir / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(DISK_BYTES))
    assert [admin.delete(f"/library/stores/{name}").status_code for name in ("copy", "source")] == [204, 204]
    assert admin.job(job["id"])["output_state"] == "deleted"
    assert shutil.disk_usage(admin.data_dir).free >= 2**19
    assert admin.delete("/library/files/filler").status_code == 204


def test_cancel_stops_the_worker_and_the_command_shows_it(admin, settings):
    running, queued = (admin.submit("tokenize", **settings, output_prefix=name) for name in "ab")
    (worker,) = wait_for(admin.workers)
    assert [admin.post(f"/jobs/{job_id}/cancel").json()["state"] for job_id in (queued, running)] == ["cancelled"] * 2
    assert is_gone(worker)
    assert admin.get(f"/jobs/{running}/download").status_code == 409
    assert [job["id"] for job in admin.get("/jobs?limit=2").json()["jobs"]] == [queued, running]

    command = [sys.executable, "-m", "lasttoken", "jobs", "--url", admin.server.url, "--data-dir", admin.data_dir]
    assert subprocess.check_output(command, text=True).splitlines()[1].split()[:3] == [queued, "tokenize", "cancelled"]
    assert json.loads(subprocess.check_output([*command, running])) == admin.job(running)


@pytest.mark.parametrize(
    ("kind", "change", "status", "message"),
    [
        ("tokenise", {}, 404, "there are"),
        ("tokenize", {"input_file": "absent.txt"}, 422, "absent.txt"),
        ("tokenize", {"input_file": "../x"}, 422, "leads outside"),
        ("tokenize", {"input_file": "\ud800"}, 422, "input_file"),
        ("tokenize", {"overlap_size": 8192}, 422, "overlap_size"),
        ("tokenize", {"trust_remote_code": True}, 422, "unknown field"),
    ],
)
def test_a_bad_job_is_not_queued(admin, settings, kind, change, status, message):
    before = admin.get("/jobs").json()
    response = admin.post(f"/jobs/{kind}", content=json.dumps(settings | change))
    assert (response.status_code, message in response.json()["error"]) == (status, True)
    assert admin.get("/jobs").json() == before


def test_uploads_are_whole_confined_and_replace_nothing_unasked(admin):
    data, name = bytes(range(256)) * 4096, '/files/in/<b>"ü".html'
    stored = admin.put(name, content=iter([data[:5], data[5:]])).json()
    assert stored == {"name": name[7:], "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    assert admin.put(name, content=b"new").status_code == 409
    download = admin.get(name)
    assert download.content == data
    assert download.headers["content-disposition"].startswith("attachment")
    assert admin.put(f"{name}?overwrite=true", content=b"new").status_code == 201
    assert admin.get(name).content == b"new"

    for refused in ("%2E%2E/escape", "jobs/new", "admin.key", "jobs/jobs.sqlite", "a%00"):
        assert admin.put(f"/files/{refused}?overwrite=true", content=b"x").status_code == 422
        assert admin.get(f"/files/{refused}").status_code == 422
    assert {admin.put(f"/files/{taken}", content=b"x").status_code for taken in ("in", "corpus.txt/x")} == {409}
    assert {admin.get(path).status_code for path in ("/files/absent", "/jobs/absent", "/jobs/absent/logs")} == {404}


def test_an_upload_that_breaks_off_leaves_nothing(admin):
    head = f"PUT /admin/files/broken/x HTTP/1.1\r\nHost: x\r\nAuthorization: {admin.headers['authorization']}\r\n"
    with socket.create_connection((admin.base_url.host, admin.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: 100\r\n\r\npart".encode())
        wait_for(lambda: list(admin.data_dir.glob("broken/.*")))
        assert admin.put("/files/broken/x", content=b"meanwhile").status_code == 409
    wait_for(lambda: not (admin.data_dir / "broken").exists())
    assert "Unexpected" not in admin.server.log()
