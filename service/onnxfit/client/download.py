"""Streams a model to disk. A transfer that breaks goes on where it was."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import httpx

from onnxfit.client.connection import Connection
from onnxfit.client.saving import replacing
from onnxfit.errors import OnnxfitError, Unavailable
from onnxfit.resources import Model


def download_model(connection: Connection, model: Model, path: Path, tell: Callable[[int, int], None]) -> None:
    digest, patience = hashlib.sha256(), connection.patience()
    with replacing(path) as file:
        while (start := file.tell()) < model.size_bytes:
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
            try:
                with connection.open("GET", f"/v1/models/{model.id}/file", headers=headers) as response:
                    if response.status_code != httpx.codes.PARTIAL_CONTENT:  # a proxy may ignore the range
                        digest = hashlib.sha256()
                        file.truncate(file.seek(0))
                    for block in response.iter_bytes():
                        digest.update(block)
                        file.write(block)
                        tell(file.tell(), model.size_bytes)
                    break
            except (httpx.RequestError, Unavailable) as error:
                if file.tell() > start:
                    patience = connection.patience()
                patience(error)
        if digest.hexdigest() != model.sha256:
            raise OnnxfitError(f"The download of {model.id} arrived damaged, so it was not saved.", "file_damaged")
