"""Streams a request's body to disk, hashing on the way. The framework's own parser would spool it a second time."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import anyio
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool

from onnxfit.api.http.parameters import MAX_NAME_LENGTH
from onnxfit.api.http.thread_pools import TRANSFERS
from onnxfit.errors import InvalidInput, TooLarge, first_line, listed
from onnxfit.spec.reading import MAX_SPEC_BYTES, Spec, check_text, read_spec
from onnxfit.store.blobs.storage import Content

_WRITE_BYTES = 2**20
_MAX_PARTS = 20_000  # some exporters write a data file for each tensor


@dataclass(frozen=True)
class FormField:
    """A multipart field that a route accepts."""

    name: str
    description: str
    repeats: bool = False
    is_ordered: bool = False  # whether the order of its repeats matters
    max_text_bytes: int | None = None  # set for text, which may be a plain field as well as a file


@dataclass(frozen=True)
class UploadedPart:
    """One part of a request's body, saved to disk."""

    field: str
    filename: str
    path: Path
    content: Content
    is_ordered: bool


@dataclass(frozen=True)
class Upload:
    """All the parts of a request's body."""

    parts: list[UploadedPart]

    def all(self, field: FormField) -> list[UploadedPart]:
        return [part for part in self.parts if part.field == field.name]

    def optional(self, field: FormField) -> UploadedPart | None:
        return next(iter(self.all(field)), None)

    def required(self, field: FormField) -> UploadedPart:
        if part := self.optional(field):
            return part
        raise InvalidInput(f"The part {field.name!r} is missing. With curl, add -F {field.name}=@PATH.")

    def fingerprint(self) -> str:
        """Hash the parts, ignoring the multipart boundary, and their order unless it matters."""

        def sort_key(part: UploadedPart) -> tuple[str, ...]:
            return (part.field,) if part.is_ordered else (part.field, part.filename, part.content.sha256)

        parts = [(part.field, part.filename, part.content.sha256) for part in sorted(self.parts, key=sort_key)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


async def receive(
    request: Request, folder: Path, fields: list[FormField], max_bytes: int, raw_name: str = ""
) -> Upload:
    """Save a multipart body in `folder`. A body of any other type counts as the first of `fields`, named `raw_name`."""
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type.lower() != b"multipart/form-data":
        with closing(_PartWriter(fields[0], raw_name, folder)) as writer:
            await _stream_body(request, writer.write, max_bytes)
            return Upload([writer.finish()])
    if not options.get(b"boundary"):
        raise InvalidInput("The Content-Type is multipart/form-data but names no boundary. Let your client set it.")
    try:
        with closing(_MultipartReader(options[b"boundary"], fields, folder)) as reader:
            await _stream_body(request, reader.parser.write, max_bytes)
            return reader.finish()
    except FormParserError as error:
        raise InvalidInput(f"The multipart body is malformed: {first_line(error)}") from None


async def receive_raw(request: Request, folder: Path, max_bytes: int, setting: str) -> Path:
    """Save the body as it is, whatever its type. `setting` names the source of `max_bytes`, for the error."""
    path = folder / uuid4().hex
    with path.open("xb") as file:
        await _stream_body(request, file.write, max_bytes, setting)
    return path


def documented(fields: list[FormField], raw: dict[str, Any] | None = None) -> dict[str, Any]:
    """Describe, for OpenAPI, the body of a route that calls `receive`. `raw` describes its non-multipart form."""
    binary = {"type": "string", "format": "binary"}
    properties = {}
    for field in fields:
        schema: dict[str, Any] = {"type": "string"} if field.max_text_bytes else binary
        if field.repeats:
            schema = {"type": "array", "items": schema}
        properties[field.name] = {"description": field.description, **schema}
    multipart = {"schema": {"type": "object", "properties": properties, "additionalProperties": False}}
    raw = raw or {"application/octet-stream": {"schema": binary | {"description": fields[0].description}}}
    return {"requestBody": {"required": True, "content": raw | {"multipart/form-data": multipart}}}


async def _stream_body(
    request: Request, write: Callable[[bytes], object], max_bytes: int, setting: str = "ONNXFIT_MAX_UPLOAD_SIZE"
) -> None:
    """Pass the body to `write` in a thread, which works on each block while the next one arrives."""

    def write_all(chunks: list[bytes]) -> None:
        for chunk in chunks:
            write(chunk)

    writing = None
    try:
        async for chunks in _blocks(request, max_bytes, setting):
            if writing:
                await asyncio.shield(writing)
            writing = asyncio.create_task(TRANSFERS.run(write_all, chunks))
    finally:
        if writing:
            with anyio.CancelScope(shield=True):  # the caller goes on to close the file
                await writing


async def _blocks(request: Request, max_bytes: int, setting: str) -> AsyncIterator[list[bytes]]:
    """Yield the body in blocks that are worth a thread's turn. Each is a list of chunks, as joining would copy them."""
    too_large = TooLarge(f"The request is larger than the limit of {max_bytes:,} bytes ({setting}).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    received = 0
    chunks, block_ends_at = [], _WRITE_BYTES
    async for chunk in request.stream():
        received += len(chunk)
        if received > max_bytes:
            raise too_large
        chunks.append(chunk)
        if received >= block_ends_at:
            yield chunks
            chunks, block_ends_at = [], received + _WRITE_BYTES
    yield chunks


class _PartWriter:
    """Writes one part to a file, and hashes it on the way."""

    def __init__(self, field: FormField, filename: str, folder: Path) -> None:
        self._field = field
        self._filename = filename
        self._path = folder / uuid4().hex
        self._file = self._path.open("xb")
        self._hash = hashlib.sha256()
        self._size = 0

    def write(self, data: bytes | memoryview) -> None:
        self._size += len(data)
        if (most := self._field.max_text_bytes) and self._size > most:
            raise TooLarge(f"The {self._field.name} is larger than the limit of {most:,} bytes.")
        self._hash.update(data)
        self._file.write(data)

    def finish(self) -> UploadedPart:
        self.close()
        content = Content(self._hash.hexdigest(), self._size)
        return UploadedPart(self._field.name, self._filename, self._path, content, self._field.is_ordered)

    def close(self) -> None:
        self._file.close()


class _MultipartReader:
    """Splits a multipart body into files as it arrives, and refuses parts that the route does not accept."""

    def __init__(self, boundary: bytes, fields: list[FormField], folder: Path) -> None:
        self._fields = {field.name: field for field in fields}
        self._folder = folder
        self._parts: list[UploadedPart] = []
        self._writers: list[_PartWriter] = []
        self._header_name, self._header_value = bytearray(), bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._complete = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": lambda data, start, end: self._writers[-1].write(memoryview(data)[start:end]),
                "on_part_end": lambda: self._parts.append(self._writers.pop().finish()),
                "on_end": self._end,
            },
        )

    def finish(self) -> Upload:
        if not self._complete:
            raise InvalidInput("The multipart body ends before its closing boundary. Send it again.")
        return Upload(self._parts)

    def close(self) -> None:
        for unfinished in self._writers:
            unfinished.close()

    def _end_header(self) -> None:
        self._headers[bytes(self._header_name).lower()] = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        name, filename = (options.get(key, b"").decode(errors="surrogateescape") for key in (b"name", b"filename"))
        field = self._fields.get(name)
        if field is None:
            raise InvalidInput(f"This route has no part {name[:100]!r}. It takes {listed(self._fields)}.")
        if not field.repeats and any(part.field == name for part in self._parts):
            raise InvalidInput(f"The part {name!r} is given more than once.")
        if len(self._parts) >= _MAX_PARTS:
            raise TooLarge(f"The request has more than the limit of {_MAX_PARTS:,} parts.")
        if not filename and not field.max_text_bytes:
            raise InvalidInput(f"The part {name!r} must be a file, with a file name. With curl: -F {name}=@PATH.")
        if len(filename) > MAX_NAME_LENGTH:
            raise InvalidInput(f"The file name of the part {name!r} is longer than {MAX_NAME_LENGTH} characters.")
        check_text(f"The file name of the part {name!r}", filename)
        self._writers.append(_PartWriter(field, filename, self._folder))

    def _end(self) -> None:
        self._complete = True


async def receive_spec(request: Request, folder: Path, kind: type[Spec]) -> Spec:
    """Read the body as a JSON spec of this `kind`."""
    body = await receive_raw(request, folder, MAX_SPEC_BYTES, "that of any spec")
    return await run_in_threadpool(lambda: read_spec(kind, body.read_bytes()))


def spec_content(kind: type[Spec]) -> dict[str, Any]:
    """Describe a JSON spec for OpenAPI. Some route must return a `kind`, or the reference will not resolve."""
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}


def documented_spec(kind: type[Spec]) -> dict[str, Any]:
    """Describe, for OpenAPI, the body of a route that calls `receive_spec`."""
    return {"requestBody": {"required": True, "content": spec_content(kind)}}
