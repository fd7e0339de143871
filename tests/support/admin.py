"""Drives a server's admin routes."""

import time

import httpx
import psutil

from tests.support.servers import ADMIN_KEY


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class AdminClient(httpx.Client):
    def __init__(self, server, key=ADMIN_KEY):
        super().__init__(base_url=f"{server.url}/admin", headers={"Authorization": f"Bearer {key}"}, timeout=60)
        self.server = server

    def submit(self, kind, **settings):
        response = self.post(f"/jobs/{kind}", json=settings)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.get(f"/jobs/{job_id}").raise_for_status().json()

    def wait_until(self, job_id, condition):
        """Or until the job has ended."""

        def reached():
            job = self.job(job_id)
            return job if job["state"] not in ("queued", "running") or condition(job) else None

        return wait_for(reached)

    def ended(self, job_id):
        return self.wait_until(job_id, lambda _: False)

    def workers(self):
        return [child for child in psutil.Process(self.server.process.pid).children() if not is_gone(child)]
