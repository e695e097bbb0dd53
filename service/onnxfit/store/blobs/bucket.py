"""Reads and writes the objects under a prefix in an S3-compatible store.

s3fs opens and closes the connection, and runs its event loop. The requests go to the aiobotocore client that it
returns, since a file system's interface has no place for checksums or for a deadline on each request. Every failure is
raised as `StorageUnreachable`.
"""

import base64
import hashlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from onnxfit.errors import StorageUnreachable, missing_extra

T = TypeVar("T")

PART_BYTES = 2**23
_MOST_PARTS = 10_000  # S3's limit for one object
_PARTS_AT_ONCE = 4
_BYTES_PER_DEADLINE = 2**21  # a request gets one more deadline's time for each 2 MiB that it carries
_SLOW_CALL_BYTES = 12 * _BYTES_PER_DEADLINE  # the size assumed for requests that carry little but take long
_CLIENT_CONFIG = {
    "retries": {"mode": "standard", "total_max_attempts": 3},
    "max_pool_connections": 128,
    "read_timeout": None,  # the deadline covers it, and a stalled upload too
    # Many stores lack AWS's newer checksums. MD5 guards what is sent, and the content's hash what is read.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_ADVICE = {
    "NoSuchBucket": "Make the bucket, or check ONNXFIT_STORAGE_URL.",
    "NoCredentialsError": _CREDENTIALS,
    "PartialCredentialsError": _CREDENTIALS,
    "InvalidAccessKeyId": _CREDENTIALS,
    "SignatureDoesNotMatch": _CREDENTIALS,
    "AccessDenied": "The credentials must allow listing, reading, writing and deleting.",
    "AuthorizationHeaderMalformed": "Check AWS_DEFAULT_REGION.",
    "RequestTimeTooSkewed": "Check this machine's clock.",
    "ValueError": "Check AWS_ENDPOINT_URL.",
    "EndpointConnectionError": "Try again shortly, or check AWS_ENDPOINT_URL.",
}


class _RequestFailed(StorageUnreachable):
    """A request to the store failed. `kind` is S3's error code, or else the name of the exception.

    The message gives only that kind: the store's own words may quote a key, and `/readyz` is open to all.
    """

    def __init__(self, error: Exception) -> None:
        self.kind = _kind_of(error)
        advice = _ADVICE.get(self.kind, "Try again shortly.")
        super().__init__(f"The object store cannot be used ({self.kind}). {advice}")


class Bucket:
    """A blocking client for `s3://BUCKET/PREFIX`, with a deadline on every request. Threads may share it."""

    def __init__(self, url: str, seconds: float) -> None:
        try:
            import s3fs
        except ImportError:
            raise missing_extra("Object storage", "s3") from None
        self.url = url.rstrip("/")
        self._seconds = seconds
        self._name, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        config = _CLIENT_CONFIG | {"connect_timeout": seconds / 2, "region_name": os.environ.get("AWS_REGION") or None}
        self._filesystem = s3fs.S3FileSystem(config_kwargs=config, skip_instance_cache=True)
        # This is slow, as it loads botocore's service models and looks for credentials.
        self._client = self._run(self._filesystem.set_session, _SLOW_CALL_BYTES)

    def blocks(self, name: str, expected_bytes: int) -> Iterator[bytes]:
        """Download an object, a part at a time.

        Raises `FileNotFoundError` only if the store says that the bucket lacks the object.
        """

        def part(start: int) -> tuple[bytes, int]:
            return self._run(self._get, min(expected_bytes, PART_BYTES), name=name, start=start)

        try:
            first, size = part(0)
            yield first
            for block, _ in _map_in_parallel(part, range(len(first), size, PART_BYTES)):
                yield block
        except _RequestFailed as failure:
            if failure.kind == "NoSuchKey":
                raise FileNotFoundError(f"{self.url}/{name}") from None
            if failure.kind != "InvalidRange":  # which is the answer for an empty object
                raise

    def upload(self, file: Path, name: str) -> None:
        """Upload a file, in parts if it is large. The object appears whole or not at all."""
        if (size := file.stat().st_size) <= PART_BYTES:
            self._send("put_object", name, file.read_bytes())
            return
        part_bytes = max(PART_BYTES, math.ceil(size / _MOST_PARTS))
        upload = {"UploadId": self._call("create_multipart_upload", name)["UploadId"]}

        def send(number: int) -> dict[str, Any]:
            with file.open("rb") as stream:
                stream.seek((number - 1) * part_bytes)
                answer = self._send("upload_part", name, stream.read(part_bytes), PartNumber=number, **upload)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            part_numbers = range(1, math.ceil(size / part_bytes) + 1)
            parts = {"Parts": list(_map_in_parallel(send, part_numbers))}
            self._call("complete_multipart_upload", name, _SLOW_CALL_BYTES, MultipartUpload=parts, **upload)
        except BaseException:
            with suppress(StorageUnreachable):
                self._call("abort_multipart_upload", name, **upload)
            raise

    def create(self, name: str, content: bytes) -> None:
        """Write a small object, unless it exists already."""
        try:
            self._send("put_object", name, content, IfNoneMatch="*")
        except _RequestFailed as failure:
            if failure.kind == "NotImplemented":  # the store has no conditional writes
                self._send("put_object", name, content)
            elif failure.kind not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise

    def remove(self, name: str) -> None:
        try:
            self._call("delete_object", name)
        except _RequestFailed as failure:
            if failure.kind != "NoSuchKey":
                raise

    def has_any(self, folder: str) -> bool:
        """Whether the folder holds any object, apart from the markers that some stores keep for folders."""
        listing = self._run(self._client.list_objects_v2, 0, Bucket=self._name, Prefix=f"{self._prefix}{folder}/")
        return any(not entry["Key"].endswith("/") for entry in listing.get("Contents", []))

    async def _get(self, name: str, start: int) -> tuple[bytes, int]:
        """Read the part that begins at `start`. Returns it and the size of the whole object."""
        span = f"bytes={start}-{start + PART_BYTES - 1}"
        answer = await self._client.get_object(Bucket=self._name, Key=self._prefix + name, Range=span)
        try:
            block = await answer["Body"].read()
        finally:
            answer["Body"].close()
        total = answer.get("ContentRange", "").rpartition("/")[2]  # as in "bytes 0-99/1234"
        return block, int(total or len(block))

    def _send(self, method: str, name: str, body: bytes, **arguments: Any) -> Any:
        """Make a request with a body, which the store checks against its MD5."""
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        return self._call(method, name, len(body), Body=body, ContentMD5=digest, **arguments)

    def _call(self, method: str, name: str, size: int = 0, **arguments: Any) -> Any:
        """Call one of the client's methods on the object `name`."""
        return self._run(getattr(self._client, method), size, Bucket=self._name, Key=self._prefix + name, **arguments)

    def _run(self, call: Callable[..., Any], size: int, **arguments: Any) -> Any:
        """Await `call` on the event loop, and cancel it at the deadline for carrying `size` bytes."""
        from fsspec.asyn import sync

        seconds = self._seconds * (1 + size / _BYTES_PER_DEADLINE)
        try:
            return sync(self._filesystem.loop, call, timeout=seconds, **arguments)
        except Exception as error:  # those of botocore and aiohttp have no other base in common
            raise _RequestFailed(error) from None


def _kind_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    response = getattr(error, "response", None)
    if isinstance(response, dict) and (code := response.get("Error", {}).get("Code")):
        return str(code)[:60]
    return type(error).__name__


def _map_in_parallel(function: Callable[[int], T], numbers: range) -> Iterator[T]:
    """Yield the results in order, from a few calls at a time, so that only a few are in memory."""
    with ThreadPoolExecutor(_PARTS_AT_ONCE, thread_name_prefix="transfer") as pool:
        for start in range(0, len(numbers), _PARTS_AT_ONCE):
            yield from pool.map(function, numbers[start : start + _PARTS_AT_ONCE])
