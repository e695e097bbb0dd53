"""Stores an archive of images or of audio as a dataset. The files stay as they are, for whichever model comes."""

import posixpath
from pathlib import Path

from onnxfit.archives import names_in_zip
from onnxfit.data.audio.checked import CheckedClips
from onnxfit.data.audio.upload import rows_of_clips
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.images.upload import rows_of_images
from onnxfit.data.media.archive import clean_path, is_junk, is_tar
from onnxfit.data.media.layouts import open_upload, write_rows
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}
_READERS = {CheckedImages: rows_of_images, CheckedClips: rows_of_clips}


def is_media_archive(source: Path, most_bytes: int) -> bool:
    """Whether a file is a tar, or a zip of images or audio. A workbook is a zip too, and may have pictures in it."""
    if is_tar(source):
        return True
    with source.open("rb") as file:
        start = file.read(1024)
    if not start.startswith(b"PK\x03\x04"):
        return False
    if (names := names_in_zip(source, most_bytes)) is None:  # then only the first entry's header can tell
        names = [start[30 : 30 + int.from_bytes(start[26:28], "little")].decode(errors="replace")]
    names = [name for name in names if not is_junk(clean_path(name))]
    if _WORKBOOK_PARTS.intersection(names):
        return False
    lacks_suffixes = bool(names) and all("/" in name and not posixpath.splitext(name)[1] for name in names)
    return lacks_suffixes or any(checker.medium.has_suffix(name) for name in names for checker in _READERS)


def convert_media(source: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store an archive of images or of audio as a dataset, and return the warnings."""
    with open_upload(source, target.parent, most_bytes, list(_READERS)) as upload:
        return write_rows(target, _READERS[upload.checker](upload, options), upload)
