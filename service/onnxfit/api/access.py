"""Decides who may send a request, and for which project. That happens before anything else is read."""

import ipaddress
import re

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from onnxfit.api.http.problems import problem_for
from onnxfit.errors import Forbidden, Unauthorized
from onnxfit.settings import Settings
from onnxfit.store.catalog import keys
from onnxfit.store.db.database import DEFAULT_PROJECT, Database

HOW_TO_MAKE_A_KEY = "Make one on the server with `onnxfit keys create --project NAME`."

_ONLY_OWN_PAGES = "Only the service's own pages may call it from a browser."
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::[0-9]{1,5})?")


def needs_keys(settings: Settings) -> bool:
    """Whether every request must have a key."""
    return settings.require_keys or not _is_loopback(settings.host)


async def project_of(secret: str | None, database: Database, settings: Settings) -> str:
    """Return the project that a key gives access to. A key that is sent is checked even where none is needed."""
    if secret is None:
        if needs_keys(settings):
            raise Unauthorized(f"This service needs a key, sent as `Authorization: Bearer KEY`. {HOW_TO_MAKE_A_KEY}")
        return DEFAULT_PROJECT

    def look_up() -> str | None:
        with database.read() as tx:
            return keys.project_opened_by(tx, secret)

    if project := await run_in_threadpool(look_up):
        return project
    raise Unauthorized(f"The key is not known, or has been revoked. {HOW_TO_MAKE_A_KEY}", "invalid_key")


class OnlyThisMachine:
    """Middleware for a service without keys, which refuses requests from other sites' pages.

    Otherwise any web page could have the browser drive the service: by a form, or by DNS rebinding.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := _refusal(scope["method"], Headers(scope=scope))):
            await problem_for(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _refusal(method: str, headers: Headers) -> Forbidden | None:
    host = ",".join(headers.getlist("host")).lower()
    parts = _HOST_AND_PORT.fullmatch(host)
    if host and not (parts and _is_loopback(parts["ipv6"] or parts["name"])):
        return Forbidden(
            f"The Host header is {host[:100]!r}, and without keys the service answers only to localhost and loopback "
            "addresses. To serve under another name, as behind a proxy, set ONNXFIT_REQUIRE_KEYS=true.",
            "foreign_host",
        )
    for origin in headers.getlist("origin"):
        if origin.lower() not in (f"http://{host}", f"https://{host}"):
            return Forbidden(f"The Origin header is {origin[:100]!r}. {_ONLY_OWN_PAGES}", "foreign_origin")
    # An image or a script that another site loads comes with no Origin. A link that the user follows is let in.
    follows_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_a_link:
        return Forbidden(f"The request comes from another site's page. {_ONLY_OWN_PAGES}", "foreign_origin")
    return None


def _is_loopback(host: str) -> bool:
    """Whether `host` is a loopback address or `localhost`.

    Other names are not resolved, since whoever controls one can change what it resolves to.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("localhost", "localhost.")
