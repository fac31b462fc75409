"""The whole server: the routes and the web page, behind checks of the key, `Host` and `Origin`."""

from __future__ import annotations

import hmac
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import FileResponse
from starlette.datastructures import Headers

from crewgraph.service.replies import refusal

_HERE = Path(__file__).parent
_FILES = {
    "/": _HERE / "page/index.html",
    "/page.js": _HERE / "page/page.js",
    "/page.css": _HERE / "page/page.css",
    "/style.css": _HERE.parent / "viz/pages/style.css",
}
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; frame-ancestors 'none'; base-uri 'none'"


def build(router: APIRouter, api_key: str | None, hosts: Iterable[str]) -> FastAPI:
    # FastAPI's own pages would load scripts from the internet.
    app = FastAPI(title="crewgraph", docs_url=None, redoc_url=None)
    app.include_router(router)
    for path, file in _FILES.items():
        app.router.add_route(path, _serving(file), include_in_schema=False)
    app.add_middleware(_Door, key=api_key, hosts={"localhost", "127.0.0.1", "::1", *(host.lower() for host in hosts)})
    return app


def _serving(file: Path) -> Any:
    async def endpoint(_: object) -> Response:
        return FileResponse(file, headers={"Content-Security-Policy": _POLICY})

    return endpoint


class _Door:
    def __init__(self, app: Any, key: str | None, hosts: set[str]) -> None:
        self._app, self._key, self._hosts = app, key, hosts

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refused = scope["type"] == "http" and self._refusal(scope["path"], Headers(scope=scope))
        await (refused or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if path.startswith("/hooks/"):  # these are signed
            return None
        host = headers.get("host", "").lower()
        try:
            known = urlsplit(f"//{host}").hostname in self._hosts or ("*" in self._hosts and self._key)
        except ValueError:
            known = False
        if not known:
            return refusal(403, "this server does not answer to that Host. Start it with --allow-host NAME.")
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
            return refusal(403, "requests from other sites' pages are refused.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        right = scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), (self._key or "").encode())
        if self._key and not right and path not in (*_FILES, "/health"):
            return refusal(401, "send the server's key, as the header Authorization: Bearer KEY.")
        return None
