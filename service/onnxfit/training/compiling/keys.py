"""Names for what this package keeps in the cache."""

from pathlib import Path

from onnxfit.runtime.code_cache import key_for_code_of


def key_of(*parts: object) -> str:
    return key_for_code_of(Path(__file__).parent, parts)
