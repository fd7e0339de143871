"""The console: static files that hold no data. The page calls the same keyed routes as any other client."""

from pathlib import Path

from fastapi import APIRouter
from starlette.responses import FileResponse, RedirectResponse

from ...core.errors import NotFound

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _MEDIA_TYPES}

_NOTHING = "default-src 'none'; base-uri 'none'; form-action 'none'"
# With no Trusted Types policy allowed, the browser refuses to turn any string into markup.
_PAGE_POLICY = (
    f"{_NOTHING}; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
# A stored report brings its own styles and plots, and may neither run nor load anything.
_REPORT_POLICY = (
    f"{_NOTHING}; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'; sandbox allow-same-origin"
)

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def front_door() -> RedirectResponse:
    return RedirectResponse("console")  # relative, so that it holds under a proxy's path prefix


@router.get("/console")
async def page() -> FileResponse:
    return await file("index.html")


@router.get("/console/{name}")
async def file(name: str) -> FileResponse:
    if not (path := _FILES.get(name)):
        raise NotFound("The console has no such file")
    headers = {
        "Content-Security-Policy": _REPORT_POLICY if name == "report.html" else _PAGE_POLICY,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return FileResponse(path, headers=headers, media_type=_MEDIA_TYPES[path.suffix])
