"""Reads tables as people save them. docs/tables.md describes what is understood."""

from onnxfit.data.tables.formats import convert_table, is_table

__all__ = ["convert_table", "is_table"]
