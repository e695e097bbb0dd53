"""Reads MNIST in any of its usual layouts, from a folder or a URL."""

import gzip
import hashlib
import io
import zipfile
from pathlib import Path

import httpx
import numpy as np

Digits = dict[str, np.ndarray]  # `image` and `label`

LAYOUTS = "train.npz and test.npz with `image` and `label`, Keras's mnist.npz, or the four IDX files, gzipped or not"
# Of the pixels and then the labels, a byte each, of the training set and then the test set.
_MNIST_SHA256 = "06b0d1f124c4e5fa796686ade41a9b778edacc8622f2195a352ef479ad44fc16"


class NoDigits(Exception):
    """The source cannot be read, or holds none of the layouts."""


def load(source: str) -> tuple[Digits, Digits]:
    """The training set and the test set. `source` is a folder, Keras's file itself, or the URL of either."""
    try:
        sets = _two_archives(source) or _keras_archive(source) or _idx_files(source)
    except (httpx.HTTPError, OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise NoDigits(f"Cannot read digits from {source}: {error}") from error
    if not sets:
        raise NoDigits(f"Found no digits at {source}. It must hold {LAYOUTS}.")
    train, test = ({"image": image.reshape(-1, 28, 28), "label": label.astype(np.int64)} for image, label in sets)
    return train, test


def is_mnist(train: Digits, test: Digits) -> bool:
    """Other sets have its layout and even its size, as Fashion-MNIST has."""
    content = b"".join(each[name].astype(np.uint8).tobytes() for each in (train, test) for name in ("image", "label"))
    return hashlib.sha256(content).hexdigest() == _MNIST_SHA256


def _two_archives(source: str) -> list[tuple[np.ndarray, np.ndarray]]:
    if source.endswith(".npz"):
        return []
    files = [_read(source, f"{part}.npz") for part in ("train", "test")]
    archives = [np.load(io.BytesIO(file)) for file in files] if all(files) else []
    return [(archive["image"], archive["label"]) for archive in archives]


def _keras_archive(source: str) -> list[tuple[np.ndarray, np.ndarray]]:
    if not (file := _read(source, "" if source.endswith(".npz") else "mnist.npz")):
        return []
    archive = np.load(io.BytesIO(file))
    return [(archive[f"x_{part}"], archive[f"y_{part}"]) for part in ("train", "test")]


def _idx_files(source: str) -> list[tuple[np.ndarray, np.ndarray]]:
    sets = []
    for part in ("train", "t10k"):
        names = f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"
        images, labels = (_read(source, name) or gzip.decompress(_read(source, f"{name}.gz")) for name in names)
        if not (images and labels):
            return []
        # A header is four bytes, and four more for each dimension.
        sets.append((np.frombuffer(images, np.uint8, offset=16), np.frombuffer(labels, np.uint8, offset=8)))
    return sets


def _read(source: str, name: str) -> bytes:
    """Empty if there is no such file."""
    if not source.startswith(("http://", "https://")):
        return path.read_bytes() if (path := Path(source, name)).is_file() else b""
    response = httpx.get(f"{source.rstrip('/')}/{name}" if name else source, follow_redirects=True, timeout=60)
    # Buckets answer 403 for a file that they lack.
    return b"" if response.status_code in (403, 404) else response.raise_for_status().content
