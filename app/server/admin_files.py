"""Uploads and downloads, streamed so that their size does not matter."""

import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

from anyio import from_thread
from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, StreamingResponse

from ..core.errors import InvalidInput, NotFound, Overloaded
from ..core.files import explaining_disk_errors, find_files
from ..jobs.confinement import ConfinedPaths
from ..jobs.library.changes import Library
from ..jobs.library.entries import Upload
from . import bodies
from .gateway import gateway_of

# A stored page or log must never run as this origin's own.
INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}
_STILL_PAGE = {"Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
MAX_UPLOADS = 16
_CHUNK_BYTES = 2**20
_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def create_router(paths: ConfinedPaths, library: Library) -> APIRouter:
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
            size = int(request.headers.get("content-length", 0))
            return await run_in_threadpool(library.upload, name, _pieces(request), size, overwrite)
        except ClientDisconnect:
            raise InvalidInput(f"The upload of {name} broke off") from None
        finally:
            arriving.release()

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


def _pieces(request: Request) -> Iterator[bytes]:
    """Runs in a thread, and asks the event loop for each piece."""
    pieces = bodies.pieces(request, gateway_of(request).settings)
    while piece := from_thread.run(pieces.__anext__):  # an empty piece ends the stream
        yield piece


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
