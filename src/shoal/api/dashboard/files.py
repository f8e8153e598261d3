"""The page, and the files that it loads."""

from functools import cache
from pathlib import Path

from starlette.responses import Response

from shoal._errors import NotFoundError
from shoal.api.service import new_router

router = new_router()

_FOLDER = Path(__file__).parents[2] / "web"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    paths = [path for path in _FOLDER.rglob("*") if path.suffix in _TYPES]
    return {path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix]) for path in paths}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
def page() -> Response:
    return file("index.html")


@router.get("/web/{name:path}", include_in_schema=False)
def file(name: str) -> Response:
    if name not in _files():
        raise NotFoundError("the dashboard has no such file; load / again")
    content, kind = _files()[name]
    return Response(content, headers=_HEADERS, media_type=kind)
