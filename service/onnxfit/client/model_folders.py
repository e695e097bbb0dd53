"""Finds a model in its folder, and the files that come with it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from onnxfit.client.staging import FileSource
from onnxfit.errors import InvalidInput
from onnxfit.schemas.companions import COMPANIONS, CONFIG, TEXT_PARTS, TOKENIZER, TOKENIZER_PARTS, VOCABULARY
from onnxfit.schemas.model_folders import ONNX_FOLDER, is_onnx, main_model
from onnxfit.schemas.vocabularies import MOST_VOCABULARY_BYTES, is_an_alphabet, vocabulary_names

_DEEPEST = 4  # folders below the given one; a hub's cache has `snapshots/<commit>/onnx/`
_LARGEST_CONFIG = 2**24
_READ_FROM_CONFIG = ("model_type", "id2label", "label_names", "pretrained_cfg", "eos_token_id", "pad_token_id")


def local_path(source: object) -> Path | None:
    """The path that a source is, if it is one. An empty string is not the working directory."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return None
    return Path(source).expanduser()


def model_in(folder: Path) -> Path:
    """Find the ONNX file that a folder stands for."""
    found = []
    for parent, folders, files in os.walk(folder):
        place = Path(parent).relative_to(folder)
        folders[:] = [name for name in folders if not name.startswith(".") and len(place.parts) < _DEEPEST]
        found += [(place / name).as_posix() for name in files if is_onnx(name) and not name.startswith(".")]
    return folder / main_model(found, f"The folder {str(folder)[:300]!r}")


def companions_beside(model: Path | None, top: Path | None, tokenizer: FileSource | None) -> dict[str, FileSource]:
    """Find the files that come with a model, by their part's name. `top` is its folder, if that is what was given.

    A `tokenizer` that is given goes first. So do the files that were saved with it, or all of them if it is a folder.
    """
    found: dict[str, Path] = {}
    if model:
        for folder in _folders_of(model, top):
            found = _companions_in(folder, model) | found
    own = local_path(tokenizer)
    if own and os.path.isdir(own):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        tokenizer = own / COMPANIONS[TOKENIZER].path
        if not tokenizer.exists():
            raise InvalidInput(f"The folder {str(own)[:300]!r} holds no tokenizer.json.", "unreadable_file")
        found |= _companions_in(own, tokenizer)
    elif own and own.name == COMPANIONS[TOKENIZER].path:
        found |= {part: path for part, path in _companions_in(own.parent, own).items() if part in TOKENIZER_PARTS}

    sources: dict[str, FileSource] = {part: path for part, path in found.items() if part != CONFIG}
    if tokenizer is not None:
        sources[TOKENIZER] = tokenizer
    if CONFIG in found and (fields := _fields_that_are_read(found[CONFIG])):
        sources[CONFIG] = fields
    return {part: source for part, source in sources.items() if TOKENIZER in sources or part not in TEXT_PARTS}


def is_file_of(model: Path, path: Path, folder: Path) -> bool:
    """Whether `path` is a file that no link leads away from `folder`."""
    real, folder = Path(os.path.realpath(path)), folder.resolve()
    # A model hub's cache links all files into one other folder. A retrained model that is put among them is no link.
    blobs = [each.with_name("blobs") for each in folder.parents if each.name == "snapshots"]
    return real.is_file() and (real.is_relative_to(folder) or real.parent in (model.resolve().parent, *blobs))


def _folders_of(model: Path, top: Path | None) -> list[Path]:
    """The model's folder and those above it, up to `top`. A folder called `onnx` belongs to the one above it."""
    folder = model.parent.resolve()
    levels = len(model.parent.relative_to(top).parts) if top else 0
    return [folder, *folder.parents[: max(levels, folder.name == ONNX_FOLDER)]]


def _companions_in(folder: Path, owner: Path) -> dict[str, Path]:
    paths = {part: folder / companion.path for part, companion in COMPANIONS.items() if part != VOCABULARY}
    found = {part: path for part, path in paths.items() if is_file_of(owner, path, folder)}
    if vocabulary := _vocabulary_in(folder, owner, beside_a_tokenizer=TOKENIZER in found):
        found[VOCABULARY] = vocabulary
    return found


def _vocabulary_in(folder: Path, owner: Path, beside_a_tokenizer: bool) -> Path | None:
    """Find the file that lists a recogniser's alphabet, which has no one name."""
    with suppress(OSError):
        for name in vocabulary_names(path.name for path in folder.iterdir()):
            path = folder / name
            is_readable = is_file_of(owner, path, folder) and path.stat().st_size <= MOST_VOCABULARY_BYTES
            if is_readable and is_an_alphabet(path.read_bytes(), beside_a_tokenizer):
                return path
    return None


def _fields_that_are_read(config: Path) -> bytes | None:
    """Cut a `config.json` down to what describes a model. Any program may have a file of this name, with secrets."""
    if config.stat().st_size > _LARGEST_CONFIG:
        return None
    try:
        content = json.loads(config.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(content, dict):
        return None
    fields = {key: content[key] for key in _READ_FROM_CONFIG if content.get(key) not in (None, "", [], {})}
    return json.dumps(fields).encode() if fields else None
