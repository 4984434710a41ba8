"""The web page's files."""

from pathlib import Path

from aiohttp import web

from live.asking import ReadError

_FOLDER = Path(__file__).with_name("page") / "dist"
FILES = {"/": "index.html"} | {f"/page/{name}": name for name in ("app.js", "app.css", "icon.svg")}

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def serve(request: web.Request) -> web.FileResponse:
    if not (path := _FOLDER / FILES[request.path]).exists():
        raise ReadError(404, "not_built", "The page has not been built. Install the package, or run `make setup`.")
    return web.FileResponse(path, headers=_HEADERS)
