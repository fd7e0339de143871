"""The admin routes: jobs, their files and the library, behind a key of their own."""

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.responses import PlainTextResponse, StreamingResponse

from ..core.errors import Conflict, InvalidInput, NotFound, Unauthorized
from ..core.files import explaining_disk_errors
from ..core.settings import Settings
from ..jobs.confinement import ConfinedPaths
from ..jobs.job import Job, JobList
from ..jobs.key import ensure_admin_key
from ..jobs.library.changes import Library
from ..jobs.supervisor import Supervisor
from ..pipelines.kinds import KINDS, Kind
from . import admin_files, admin_library
from .json_body import read_json
from .openapi import request_body

MAX_LOG_BYTES = 2**20
MAX_LISTED = 1000
_CHANGES = {"requestBody": {"required": False, "content": {"application/json": {"schema": {"type": "object"}}}}}
_PICKED_AMONG = {
    "files": ("input_file", "labels_file", "references_file"),
    "folders": ("books",),
    "stores": ("store",),
    "verifiers": ("verifier", "verifiers", "traffic_of", "recipe_of"),
    "upstreams": ("judge", "references_from", "fallback"),
}

_bearer = HTTPBearer(scheme_name="Admin key", description="LASTTOKEN_ADMIN_KEY, or admin.key.", auto_error=False)
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]


class Admin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._paths = ConfinedPaths(settings)
        with explaining_disk_errors():
            self._supervisor = Supervisor(settings)
            self._key = ensure_admin_key(settings).encode()
        self._table = self._supervisor.table
        self.start, self.stop = self._supervisor.start, self._supervisor.stop
        self.check_data_dir = self._table.check_present

        checks = [Depends(self.require_key), Depends(self.check_data_dir), Depends(self._relative_paths)]
        self.router = router = APIRouter(prefix="/admin", tags=["admin"], dependencies=checks)
        for kind in KINDS.values():
            describe = {"name": kind.name, "description": kind.summary, "openapi_extra": _form(kind)}
            router.post(f"/jobs/{kind.name}", status_code=202, **describe)(self._submitter(kind))  # type: ignore[arg-type]
        router.post("/jobs/{kind}", include_in_schema=False)(_unknown_kind)
        router.get("/jobs")(self.list_jobs)
        router.get("/jobs/{id}")(self.get_job)
        router.delete("/jobs/{id}", status_code=204)(self.delete_job)
        router.post("/jobs/{id}/cancel")(self.cancel_job)
        router.post("/jobs/{id}/resume", status_code=202, openapi_extra=_CHANGES)(self.resume_job)
        router.get("/jobs/{id}/logs", response_class=PlainTextResponse)(self.get_logs)
        router.get("/jobs/{id}/download", response_class=StreamingResponse)(self.download_outputs)
        library = Library(self._paths, self._table)
        router.include_router(admin_files.create_router(self._paths, library))
        router.include_router(admin_library.create_router(library))

    async def require_key(self, bearer: Bearer) -> None:
        if not hmac.compare_digest(bearer.credentials.encode("latin-1") if bearer else b"", self._key):
            raise Unauthorized("Admin routes need the admin key, sent as 'Authorization: Bearer KEY'")

    async def _relative_paths(self) -> AsyncIterator[None]:
        try:
            with explaining_disk_errors():
                yield
        except InvalidInput as error:
            error.args = tuple(self._paths.shorten(str(message)) for message in error.args)
            raise

    def _submitter(self, kind: Kind) -> Callable[[Request], Awaitable[Job]]:
        async def submit(request: Request) -> Job:
            return await run_in_threadpool(self._supervisor.submit, kind, await read_json(request, self._settings))

        return submit

    def list_jobs(
        self, limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100, offset: Annotated[int, Query(ge=0, lt=2**63)] = 0
    ) -> JobList:
        return JobList(jobs=list(map(self._table.checked, self._table.newest(limit=limit, offset=offset))))

    def get_job(self, id: str) -> Job:
        return self._table.checked(self._table.get(id))

    def delete_job(self, id: str) -> None:
        """Removes a job that has ended, and its log. Its outputs stay; one with an unfinished store is refused."""
        self._supervisor.remove(id)

    def cancel_job(self, id: str) -> Job:
        """Stops a queued or running job. What it has finished stays."""
        return self._supervisor.cancel(id)

    async def resume_job(self, id: str, request: Request) -> Job:
        """Queues a failed or cancelled job again, to go on where it was. A body has settings to change."""
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        changes = await read_json(request, self._settings) if has_body else {}
        if not isinstance(changes, dict):
            raise InvalidInput("The body is an object of the settings to change")
        return await run_in_threadpool(self._supervisor.resume, id, changes)

    def get_logs(self, id: str) -> PlainTextResponse:
        """The last MiB of what the job's workers printed."""
        path, text = self._table.log_path(self._table.get(id).id), b""
        if path.exists():
            with path.open("rb") as log:
                log.seek(max(path.stat().st_size - MAX_LOG_BYTES, 0))
                text = log.read(MAX_LOG_BYTES)
        return PlainTextResponse(text.decode(errors="replace"), headers=admin_files.INERT)

    def download_outputs(self, id: str) -> StreamingResponse:
        """The job's outputs as one zip file."""
        job = self.get_job(id)
        if job.output_notice:
            raise (NotFound if job.output_state == "deleted" else Conflict)(job.output_notice)
        if job.state != "succeeded":
            raise Conflict(f"Job {id} has no outputs yet: its state is {job.state}")
        return admin_files.zip_response(self._paths, job.outputs, f"{job.kind}-{job.id}.zip")


def _form(kind: Kind) -> dict[str, Any]:
    """A setting that takes a name says, as `pick`, which list of `/admin/library/names` has such names."""
    body = request_body(kind.settings)
    properties = body["requestBody"]["content"]["application/json"]["schema"]["properties"]
    for among, names in _PICKED_AMONG.items():
        for name in properties.keys() & set(names):
            properties[name]["pick"] = among
    return body


def _unknown_kind(kind: str) -> None:
    raise NotFound(f"No kind of job is called {kind!r:.80}; there are {', '.join(KINDS)}")
