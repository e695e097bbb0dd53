"""Checks an uploaded `tokenizer.json`."""

from pathlib import Path

from onnxfit.data.tokens import Tokenizer
from onnxfit.errors import InvalidInput


def run(file: Path, scratch: Path) -> None:
    if not Tokenizer(file).vocabulary:
        raise InvalidInput("The part 'tokenizer' has an empty vocabulary. Save it once trained.", "invalid_tokenizer")
