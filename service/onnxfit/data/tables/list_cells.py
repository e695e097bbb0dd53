"""Reads the lists that a CSV or a sheet holds as text: in JSON, or in Python's notation, as pandas saves them."""

import ast
import json
import re
import warnings

import pyarrow as pa

from onnxfit.user_text import is_unicode

_LIST_OF_WORDS = re.compile(r"""\[\s*["'{]""")


def begins_a_list_of_words(cell: str) -> bool:
    """Whether a cell begins like a list of strings or of objects. `[0, 10]` may well be a class."""
    return bool(_LIST_OF_WORDS.match(cell))


def as_json_lists(cells: pa.Array) -> pa.Array | None:
    """Write each cell's list in JSON. Returns None if a cell that is not empty holds anything else."""
    texts = []
    for cell in cells.to_pylist():
        cell = (cell or "").strip()
        if (text := cell and _as_json(cell)) is None:
            return None
        texts.append(text)
    return pa.array(texts, pa.string())


def _as_json(cell: str) -> str | None:
    for parse in (json.loads, _python_literal):
        try:
            value = parse(cell)
            text = json.dumps(value, ensure_ascii=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last is the parser's own limit
            continue
        return text if isinstance(value, list) and is_unicode(text) else None
    return None


def _python_literal(cell: str) -> object:
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(cell)
    # NumPy writes ['a' 'b'], which Python would join into one word.
    if repr(value).replace(" ", "") != cell.replace(" ", ""):
        raise ValueError("Python would write it in another way")
    return value
