"""Serves the dashboard and the page that describes the API. Their files hold no data, so they need no key."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_OWN_FILES_ONLY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
# With no trusted types, the browser refuses to parse any string as markup, so a name can only be text.
_DASHBOARD_POLICY = (
    f"{_OWN_FILES_ONLY}; style-src 'self'; img-src 'self' blob:; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_SWAGGER_POLICY = f"{_OWN_FILES_ONLY}; style-src 'self' 'unsafe-inline'; img-src 'self' data:"


class _Files(StaticFiles):
    """Static files, served with a strict content security policy."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Content-Security-Policy"] = _SWAGGER_POLICY if path == "docs.html" else _DASHBOARD_POLICY
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-cache"  # or an upgrade could mix old modules with new ones
        return response


def install(app: FastAPI) -> None:
    """Add the routes of the dashboard, of `/docs` and of their static files."""
    files = _Files(directory=Path(__file__).with_name("static"))

    async def dashboard(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    async def docs(request: Request) -> Response:
        return await files.get_response("docs.html", request.scope)

    app.add_route("/", dashboard, include_in_schema=False)
    app.add_route("/docs", docs, include_in_schema=False)
    app.mount("/static/swagger", _Files(packages=[("fastapi_offline", "static")]))
    app.mount("/static", files)
