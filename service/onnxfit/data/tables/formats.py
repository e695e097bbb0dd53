"""Tells the formats of tables apart by their content."""

import gzip
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxfit.data.tables.conll import convert_conll, is_conll
from onnxfit.data.tables.delimited import convert_delimited
from onnxfit.data.tables.json_records import convert_json, is_json
from onnxfit.data.tables.parquet import PARQUET, convert_parquet
from onnxfit.data.tables.text_file import GZIP, GZIP_DAMAGE, HEAD_BYTES, as_utf8, gunzip, head_of, is_text
from onnxfit.data.tables.workbook import convert_workbook, is_workbook
from onnxfit.errors import InvalidDataset
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions
from onnxfit.system.upload_limits import DEFAULT_MAX_UNPACKED_SIZE

_DOCUMENT = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml|<!doctype|<html|<table|%PDF|PK\x03\x04)", re.IGNORECASE)


def is_table(source: Path, options: TableOptions, most_bytes: int) -> bool:
    """Whether a file, which may be gzipped, is Parquet, a workbook, or any text but a document such as HTML."""
    head = head_of(source)
    if head.startswith(GZIP):
        try:
            with gzip.open(source) as file:
                head = file.read(HEAD_BYTES)
        except GZIP_DAMAGE:
            return True  # reading it names the damage
    if _is_parquet(head) or is_workbook(source, most_bytes):
        return True
    return _reads_as_text(head, options) and not _DOCUMENT.match(head)


def convert_table(
    source: Path,
    name: str,
    target: Path,
    options: TableOptions | None = None,
    most_bytes: int = DEFAULT_MAX_UNPACKED_SIZE,
) -> list[Notice]:
    """Write the table in `source` as a stored dataset. Temporary files go beside `target`."""
    options = options or TableOptions()
    with TemporaryDirectory(dir=target.parent) as temporary:
        if head_of(source).startswith(GZIP):
            source = gunzip(source, Path(temporary), most_bytes)
        head = head_of(source)
        if _is_parquet(head):
            return convert_parquet(source, target, options, most_bytes)
        if is_workbook(source, most_bytes):
            return convert_workbook(source, target, options, most_bytes)
        if not _reads_as_text(head, options):
            raise InvalidDataset(f"{name!r} is not a table in CSV, TSV, Parquet, Excel or JSON.", "unsupported_format")
        text, notices = as_utf8(source, Path(temporary), options.encoding)
        if is_json(text):
            return notices + convert_json(text, target, options, most_bytes)
        if is_conll(text, name, options):
            return notices + convert_conll(text, target, options, most_bytes)
        return notices + convert_delimited(text, target, options, most_bytes)


def _reads_as_text(head: bytes, options: TableOptions) -> bool:
    """A file whose encoding is named is text, even if it has enough control characters to look binary."""
    return bool(options.encoding) or is_text(head)


def _is_parquet(head: bytes) -> bool:
    return head.startswith(PARQUET) and b"\0" in head  # a CSV's header may begin with PAR1 too
