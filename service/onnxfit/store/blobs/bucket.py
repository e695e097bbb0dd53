"""Objects under a prefix in an S3-compatible store. Every call has a deadline, and every failure is an outage."""

import base64
import hashlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from onnxfit.errors import StorageAway, missing_extra

Result = TypeVar("Result")

PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 2**23, 10_000, 4
_BYTES_PER_DEADLINE = 2**21  # a call gets that much longer for what it carries
_AS_SLOW_AS_BYTES = 12 * _BYTES_PER_DEADLINE  # for the calls that carry little and do much
_CLIENT = {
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


class _Failed(StorageAway):
    """It tells only the kind of failure: the store's own words may quote a key, and `/readyz` is open to all."""

    def __init__(self, error: Exception) -> None:
        answer = getattr(error.__cause__, "response", None)
        code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else None
        self.kind = "no answer in time" if isinstance(error, TimeoutError) else str(code or type(error).__name__)[:60]
        advice = _ADVICE.get(self.kind, "Try again shortly.")
        super().__init__(f"The object store cannot be used ({self.kind}). {advice}")


class Bucket:
    def __init__(self, url: str, seconds: float) -> None:
        try:
            import s3fs
        except ImportError:
            raise missing_extra("Object storage", "s3") from None
        self.url, self._seconds = url.rstrip("/"), seconds
        self._name, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        client = _CLIENT | {"connect_timeout": seconds / 2, "region_name": os.environ.get("AWS_REGION") or None}
        self._s3 = s3fs.S3FileSystem(config_kwargs=client, skip_instance_cache=True)
        self._s3.retries = 1  # botocore has repeated the call already
        self._ask(self._s3.set_session, _AS_SLOW_AS_BYTES)  # loads botocore's tables, and looks for credentials

    def blocks(self, name: str, expected_bytes: int) -> Iterator[bytes]:
        """Raises FileNotFoundError only where the store says that the bucket lacks it."""

        def part(start: int) -> tuple[bytes, int]:
            return self._ask(self._get, min(expected_bytes, PART_BYTES), name=name, start=start)

        try:
            first, size = part(0)
            yield first
            yield from (block for block, _ in _several_at_once(part, range(len(first), size, PART_BYTES)))
        except _Failed as failure:
            if failure.kind == "NoSuchKey":
                raise FileNotFoundError(f"{self.url}/{name}") from None
            if failure.kind != "InvalidRange":  # as for an empty object
                raise

    def upload(self, file: Path, name: str) -> None:
        """The object appears whole or not at all."""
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
            parts = {"Parts": list(_several_at_once(send, range(1, math.ceil(size / part_bytes) + 1)))}
            self._call("complete_multipart_upload", name, _AS_SLOW_AS_BYTES, MultipartUpload=parts, **upload)
        except BaseException:
            with suppress(StorageAway):
                self._call("abort_multipart_upload", name, **upload)
            raise

    def create(self, name: str, content: bytes) -> None:
        """Unless it exists."""
        try:
            self._send("put_object", name, content, IfNoneMatch="*")
        except _Failed as failure:
            if failure.kind == "NotImplemented":
                self._send("put_object", name, content)
            elif failure.kind not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise

    def remove(self, name: str) -> None:
        try:
            self._call("delete_object", name)
        except _Failed as failure:
            if failure.kind != "NoSuchKey":
                raise

    def has_any(self, folder: str) -> bool:
        where = {"Bucket": self._name, "Prefix": f"{self._prefix}{folder}/"}
        listed = self._ask(self._s3._call_s3, 0, method="list_objects_v2", **where).get("Contents", [])
        return any(not each["Key"].endswith("/") for each in listed)

    async def _get(self, name: str, start: int) -> tuple[bytes, int]:
        """A part, and the whole object's size."""
        span = f"bytes={start}-{start + PART_BYTES - 1}"
        answer = await self._s3._call_s3("get_object", Bucket=self._name, Key=self._prefix + name, Range=span)
        try:
            block = await answer["Body"].read()
        finally:
            answer["Body"].close()
        return block, int(answer.get("ContentRange", "").rpartition("/")[2] or len(block))

    def _send(self, method: str, name: str, body: bytes, **arguments: Any) -> Any:
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        return self._call(method, name, len(body), Body=body, ContentMD5=digest, **arguments)

    def _call(self, method: str, name: str, size: int = 0, **arguments: Any) -> Any:
        where = {"Bucket": self._name, "Key": self._prefix + name}
        return self._ask(self._s3._call_s3, size, method=method, **where, **arguments)

    def _ask(self, call: Callable[..., Any], size: int, **arguments: Any) -> Any:
        from fsspec.asyn import sync

        try:
            return sync(self._s3.loop, call, timeout=self._seconds * (1 + size / _BYTES_PER_DEADLINE), **arguments)
        except Exception as error:  # those of s3fs, botocore and aiohttp have no other base in common
            raise _Failed(error) from None


def _several_at_once(function: Callable[[int], Result], numbers: range) -> Iterator[Result]:
    """In order, and with only a few results in memory."""
    with ThreadPoolExecutor(_PARTS_AT_ONCE, thread_name_prefix="transfer") as pool:
        for start in range(0, len(numbers), _PARTS_AT_ONCE):
            yield from pool.map(function, numbers[start : start + _PARTS_AT_ONCE])
