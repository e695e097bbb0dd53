"""Decides when pyarrow imports pandas, where that is installed.

By itself it does so the first time that it converts any value, which takes longer than reading a small table.
"""

import sys
from contextlib import suppress
from importlib.abc import MetaPathFinder

import pyarrow as pa


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def put_pandas_off() -> None:
    """Have pyarrow look for pandas in vain. It remembers that, until it is asked for a pandas object."""
    finder = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def use_pandas_if_present() -> None:
    """Let pyarrow give times in nanoseconds as pandas' objects. Python's own cannot hold them all."""
    with suppress(ImportError):
        pa.array([0]).to_pandas()
