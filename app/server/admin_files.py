"""Uploads and downloads, streamed so that their size does not matter."""

import hashlib
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from anyio import from_thread
from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, StreamingResponse

from ..core.errors import Conflict, InvalidInput, NotFound, Overloaded, TooLarge
from ..core.files import atomic_write, explaining_disk_errors, find_files, free_bytes, nearest_existing
from ..jobs.confinement import ConfinedPaths
from ..jobs.table import JobTable
from ..pipelines.ownership.claims import claimed
from ..pipelines.ownership.owners import check_owner
from . import bodies
from .gateway import gateway_of

# A stored page or log must never run as this origin's own.
INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}
_STILL_PAGE = {"Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
MAX_UPLOADS = 16
_CHUNK_BYTES = 2**20
_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class Upload(BaseModel):
    name: str
    bytes: int
    sha256: str


def create_router(paths: ConfinedPaths, table: JobTable) -> APIRouter:
    router = APIRouter()
    arriving = threading.BoundedSemaphore(MAX_UPLOADS)

    @router.put("/files/{name:path}", status_code=201, openapi_extra={"requestBody": _BYTES})
    async def upload_file(name: str, request: Request, overwrite: bool = False) -> Upload:
        """Stores the body under this name, which jobs can then use as a path."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise InvalidInput("Send the file itself as the body, not a form: curl -T FILE")
        if not arriving.acquire(blocking=False):
            raise Overloaded(f"{MAX_UPLOADS} uploads are under way, which is the limit")
        try:
            return await run_in_threadpool(store, name, request, overwrite)
        except ClientDisconnect:
            raise InvalidInput(f"The upload of {name} broke off") from None
        finally:
            arriving.release()

    def store(name: str, request: Request, overwrite: bool) -> Upload:
        paths.require_shown(path := paths.place(Path(name)))
        _check_upload(name, path, request, overwrite)
        with explaining_disk_errors(), claimed(writes=[path], follow_links=False):
            replaces = path.exists()
            size, digest = _receive(request, path, lambda: _check_upload(name, path, None, overwrite))
            if replaces:
                table.note_change(paths.show(path), "replaced")
        return Upload(name=paths.show(path), bytes=size, sha256=digest)

    @router.get("/reports/{name:path}", response_class=FileResponse)
    def show_report(name: str) -> FileResponse:
        """An .html file as a page, in which nothing runs and from which nothing is fetched."""
        if (path := paths.place(Path(name))).suffix != ".html" or not path.is_file():
            raise NotFound(f"No report is called {name}")
        return FileResponse(path, headers=INERT | _STILL_PAGE, media_type="text/html")

    @router.get("/files/{name:path}", response_class=FileResponse)
    def download_file(name: str) -> FileResponse:
        """One file; a `Range` header continues a broken download."""
        with explaining_disk_errors():
            if not (path := paths.place(Path(name))).is_file():
                raise NotFound(f"No file is called {name}")
        return FileResponse(path, headers=INERT, media_type="application/octet-stream", filename=path.name)

    return router


def _check_upload(name: str, path: Path, request: Request | None, overwrite: bool) -> None:
    if path.is_dir() or not nearest_existing(path.parent).is_dir():
        raise Conflict(f"{name or 'An empty name'} is a folder, or lies under a file")
    check_owner(path, writes=None)
    if path.exists() and not overwrite:
        raise Conflict(f"{name} exists already: add ?overwrite=true to replace it")
    size, free = int(request.headers.get("content-length", 0)) if request else 0, free_bytes(path)
    if size > free:
        raise TooLarge(f"The upload has {size:,} bytes, and the disk has room for {free:,}")


def _receive(request: Request, path: Path, check_again: Callable[[], None]) -> tuple[int, str]:
    """Runs in a thread, and asks the event loop for each piece."""
    digest, pieces = hashlib.sha256(), bodies.pieces(request, gateway_of(request).settings)
    with atomic_write(path) as file:
        while piece := from_thread.run(pieces.__anext__):  # an empty piece ends the stream
            file.write(piece)
            digest.update(piece)
        check_again()  # a store may have come to be in its folder meanwhile
        return file.tell(), digest.hexdigest()


def zip_response(paths: ConfinedPaths, outputs: list[str], file_name: str) -> StreamingResponse:
    """Each output sits at the top of the archive, under its own name."""
    members: dict[str, Path] = {}
    for output in outputs:
        if not (path := paths.place(Path(output))).exists():
            raise NotFound(f"The output {output} is no longer there")
        members |= {str(file.relative_to(path.parent)): paths.place(file) for file in find_files(path)}
    headers = INERT | {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return StreamingResponse(_zipped(members), media_type="application/zip", headers=headers)


class _Outbox(list[bytes]):
    """A file that only collects what is written. With no way to seek, `zipfile` writes strictly in order."""

    def write(self, data: bytes) -> int:
        self.append(data)
        return len(data)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        data = b"".join(self)
        self.clear()
        return data


def _zipped(members: dict[str, Path]) -> Iterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:  # type: ignore[call-overload]
        for name, path in members.items():
            entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            with path.open("rb") as source, archive.open(entry, "w") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    target.write(chunk)
                    yield outbox.take()
    yield outbox.take()
