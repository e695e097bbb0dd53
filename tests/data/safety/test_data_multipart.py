"""Fuzzes the reader of multipart bodies."""

import asyncio
import hashlib
import random
from collections import Counter
from itertools import pairwise

import pytest
from fastapi import Request

from onnxfit.api.http import bodies
from onnxfit.api.jobs.submission import FIELDS
from onnxfit.errors import OnnxfitError
from tests.data.safety.data_fuzzing import mutated

_ODD_HEADERS = [
    *(b"", b": x", b"a", b"a:", b"Content-Disposition:", b"Content-Disposition: form-data", b"a: " + b"b" * 9000),
    *(b'Content-Disposition: \xff; \xb5="\xff"; name="model', b"Content-Disposition: ;;name=spec;filename*=a"),
    *(b"Content-Transfer-Encoding: base64", b" folded", b"a: b\r\n" * 99 + b"a: b"),
]


def body_of(chance, is_sound):
    """The Content-Type, the body, and the parts as they were meant."""
    boundary = chance.choice([b"b", b"--", b"----Boundary0123", b"x" * 70])
    names = [
        *chance.sample(["spec", "model", "dataset"], chance.randint(1, 3)),
        *["external_data"] * chance.randrange(3),
    ]
    pieces = [b"\r\n", b"\r", b"\r\n--", b"\r\n--" + boundary[:-1] + b"!", b"!--" + boundary, b"\0\xff", b"text"]
    parts = [
        (name, "é;.bin", b"".join(each + b"." for each in chance.choices(pieces, k=chance.randrange(4))))
        for name in names
    ]
    body = b""
    for name, filename, content in parts:
        header = f'Content-Disposition: form-data; name="{name}"; filename="{filename}"'.encode()
        if not is_sound and chance.random() < 0.15:
            header = chance.choice([b"", header + b"\r\n"]) + chance.choice(_ODD_HEADERS)
        body += b"--%b\r\n%b\r\n\r\n%b\r\n" % (boundary, header, content)
    return b"multipart/form-data; boundary=" + boundary, body + b"--%b--\r\n" % boundary, parts


async def receive(chance, kind, body, folder):
    cuts = [0, *sorted(chance.choices(range(len(body) + 1), k=chance.randrange(4))), len(body)]
    chunks = [body[start:end] for start, end in pairwise(cuts)]

    async def next_message():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    request = Request({"type": "http", "headers": [(b"content-type", kind)]}, next_message)
    return await bodies.receive(request, folder, FIELDS, 2**20)


async def outcome_of(seed, folder):
    chance, is_sound = random.Random(seed), seed % 5 == 0
    kind, body, meant = body_of(chance, is_sound)
    if not is_sound:
        kind, body = (mutated(chance, kind), body) if chance.random() < 0.2 else (kind, mutated(chance, body))
    try:
        upload = await receive(chance, kind, body, folder)
    except OnnxfitError as error:
        if is_sound or not 400 <= error.status < 500:
            raise
        return "refused"
    parts = [(part.field, part.filename, part.path.read_bytes()) for part in upload.parts]
    assert [part.content.sha256 for part in upload.parts] == [hashlib.sha256(each[2]).hexdigest() for each in parts]
    assert parts == meant or not is_sound
    return "read"


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_body_is_read_or_refused_wherever_its_chunks_end(tmp_path, monkeypatch, count):
    monkeypatch.setattr(bodies, "_WRITE_BYTES", 1)

    async def fuzz():
        outcomes = Counter()
        for seed in range(count):
            try:
                outcomes[await outcome_of(seed, tmp_path)] += 1
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
            for path in tmp_path.iterdir():
                path.unlink()
        return outcomes

    outcomes = asyncio.run(fuzz())
    assert min(outcomes["read"], outcomes["refused"]) > count // 5
