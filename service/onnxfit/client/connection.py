"""HTTP to one service: its key, retries that are safe, and its errors as exceptions."""

import ipaddress
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from uuid import uuid4

import httpx
from pydantic import BaseModel, ValidationError

from onnxfit import __version__, errors
from onnxfit.errors import InvalidInput, OnnxfitError, Unavailable, first_line

Answer = TypeVar("Answer", bound=BaseModel)
Value = TypeVar("Value")

_CONNECT_SECONDS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 5
_WORTH_A_RETRY = (502, 503, 504)
_ERRORS: dict[int, type[OnnxfitError]] = {
    400: errors.InvalidInput,
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.TooLarge,
    422: errors.InvalidInput,
    429: errors.QueueFull,
    507: errors.Unavailable,
} | dict.fromkeys(_WORTH_A_RETRY, errors.Unavailable)


class Connection:
    """The HTTP connection to one service. With `socket`, a Unix socket's path, the host in `url` is only a name."""

    def __init__(self, url: str, key: str | None, timeout: float, retry_seconds: float, socket: str | None = None):
        address = _address(url)
        headers = {"User-Agent": f"onnxfit/{__version__}"}
        if key := (key or "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InvalidInput("The key has characters that are not printable ASCII. Copy it again.")
            headers["Authorization"] = f"Bearer {key}"
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self.explain_silence: Callable[[], str | None] = lambda: None  # why no retry can help, if that is known
        self._retry_seconds = retry_seconds
        self.has_answered = False
        self._is_private = socket is not None
        self._http = httpx.Client(
            base_url=address,
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            transport=_own_transport(address, socket),
        )

    @property
    def is_starting(self) -> bool:
        """Whether this is a private service that has not answered yet. Its socket takes requests all the same."""
        return self._is_private and not self.has_answered

    def close(self) -> None:
        self._http.close()

    def get(self, kind: type[Answer], path: str, **query: Any) -> Answer:
        return self.parse(kind, self.send("GET", path, params=query))

    def create(self, kind: type[Answer], path: str, **request: Any) -> Answer:
        """Post a new resource. Every retry has the same `Idempotency-Key`, so the service creates it once."""
        return self.parse(kind, self.send("POST", path, headers={"Idempotency-Key": uuid4().hex}, **request))

    def delete(self, path: str) -> None:
        tries = 0

        def attempt() -> None:
            nonlocal tries
            tries += 1
            try:
                with self.open("DELETE", path):
                    return
            except errors.NotFound:
                if tries == 1:  # later, it shows that a try whose answer was lost has worked
                    raise

        self.retrying(attempt)

    def send(self, method: str, path: str, **request: Any) -> httpx.Response:
        """Send a request, with retries, and read the whole response."""

        def attempt() -> httpx.Response:
            with self.open(method, path, **request) as response:
                response.read()
                return response

        return self.retrying(attempt)

    @contextmanager
    def open(
        self, method: str, path: str, params: dict[str, Any] | None = None, **request: Any
    ) -> Iterator[httpx.Response]:
        """Send a request once, and yield the response with its body unread. An error status is raised."""
        query = {key: value for key, value in (params or {}).items() if value is not None}
        with self._http.stream(method, path, params=query, **request) as response:
            self.has_answered = True
            if not response.is_success:
                raise self._error_in(response)
            yield response

    def retrying(self, attempt: Callable[[], Value]) -> Value:
        """Call `attempt` until it succeeds, or it is time to give up."""
        backoff = self.backoff()
        while True:
            try:
                return attempt()
            except (httpx.RequestError, Unavailable) as error:
                backoff(error)

    def backoff(self) -> Callable[[Exception], None]:
        """Return a function to call after each failure of one request. It pauses, or raises when it is time to stop."""
        pause = _FIRST_PAUSE_SECONDS
        give_up_at = 0.0  # set at the first failure

        def after(error: Exception) -> None:
            nonlocal pause, give_up_at
            give_up_at = give_up_at or time.monotonic() + self._retry_seconds
            if cause := self.explain_silence():
                raise Unavailable(cause, "no_service") from None
            if not self._is_transient(error) or time.monotonic() + pause > give_up_at:
                if isinstance(error, Unavailable):
                    raise error from None
                raise self._no_answer(error) from None
            time.sleep(pause * random.uniform(0.5, 1))  # so that many clients do not return together
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

        return after

    def parse(self, kind: type[Answer], response: httpx.Response) -> Answer:
        try:
            return kind.model_validate_json(response.content, extra="allow")  # a newer service has more fields
        except ValidationError as error:
            fault = error.errors()[0]
            raise OnnxfitError(
                f"The answer from {self.url} is not one that onnxfit {__version__} understands "
                f"({'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}). Check the URL and both versions.",
                "bad_answer",
            ) from None

    def _is_transient(self, error: Exception) -> bool:
        """Whether a retry may help. An address that has never answered is more likely wrong than down."""
        if isinstance(error, Unavailable):
            return error.status in _WORTH_A_RETRY
        return self.has_answered or not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)

    def _no_answer(self, error: Exception) -> Unavailable:
        advice = "Check the URL, and that `onnxfit serve` runs there."
        return Unavailable(f"No answer from {self.url}: {first_line(error).rstrip('.')}. {advice}", "no_service")

    def _error_in(self, response: httpx.Response) -> OnnxfitError:
        """Turn an error response into the exception that the service raised."""
        response.read()
        status = response.status_code
        moved = f", and points to {response.headers['location']}" if response.has_redirect_location else ""
        detail = f"{self.url} answered {status} {response.reason_phrase}{moved}."
        code = "bad_answer"
        with suppress(ValueError, KeyError, TypeError):  # a proxy's errors have other shapes
            problem = response.json()
            detail, code = str(problem["detail"]), str(problem["code"])
        if code == "unauthorized":
            detail += " Put it in the variable ONNXFIT_KEY."
        error = _ERRORS.get(status, OnnxfitError)(detail, code)
        error.status = status
        return error


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        address = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16:
            return address.copy_with(query=None, fragment=None)  # as copied from the dashboard
    raise InvalidInput("The service's URL must be like http://HOST:PORT or https://HOST.")


def _own_transport(address: httpx.URL, socket: str | None) -> httpx.HTTPTransport | None:
    """The transport to a service on this machine. With the usual ones, even its requests would go to HTTP_PROXY."""
    if not (socket or _is_this_machine(address.host)):
        return None
    # Plain HTTP has no certificate to verify, and reading the authorities' takes longer than many requests.
    return httpx.HTTPTransport(uds=socket, verify=address.scheme == "https")


def _is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
