"""Reads CoNLL files, which have a word with its tags on each line, and an empty line after each sentence.

A sentence becomes a row, and each of its cells is a list in JSON.
"""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from onnxfit.data.columns import write_dataset
from onnxfit.data.tables.conll_layout import (
    DOCUMENT_START,
    NOTHING,
    TAGS,
    WORDS,
    ConllLayout,
    Sentence,
    find_layout,
    has_conll_name,
)
from onnxfit.data.tables.store import ColumnStore
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

LONGEST_SENTENCE = 2**20  # in characters, with its tags
MOST_FIELDS = 100
_SAMPLE_CHARACTERS = 2**15
_BLOCK_CHARACTERS = 2**20
_OPTIONS = ("conll", "encoding", "max_rows")


def is_conll(path: Path, name: str, options: TableOptions) -> bool:
    """Whether a UTF-8 file is CoNLL: by the option, by its name, or by its content."""
    if options.conll is not None:
        return options.conll
    if not set(options.given) <= set(_OPTIONS):  # those of a table
        return False
    return has_conll_name(name) or _layout_of(path).is_evident


def convert_conll(path: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store a CoNLL file as a dataset, and return the warnings. The file must be in UTF-8."""
    options.allow_only("a CoNLL file", *_OPTIONS)
    layout = _layout_of(path)
    if len(layout.names) > MOST_FIELDS:
        raise TooLarge(f"The CoNLL file has {len(layout.names):,} fields on a line, and the limit is {MOST_FIELDS}.")
    places = {name: place for place, name in enumerate(layout.names) if name}
    reader = _SentenceReader(path, layout)
    used = set()  # the columns that hold more than `_`
    with ColumnStore(target.parent, most_bytes) as store:
        for block in _blocks(islice(reader.sentences(), options.max_rows)):
            for name, place in places.items():
                lists = [[row[place] for row in sentence] for sentence in block]
                if name in (WORDS, TAGS) or any(set(cells) != {NOTHING} for cells in lists):
                    used.add(name)
                store.add(place, pa.array([json.dumps(cells, ensure_ascii=False) for cells in lists], pa.string()))
        if not used:
            raise InvalidDataset("The CoNLL file has no words.")
        names = dict.fromkeys([WORDS, TAGS, *(name for name in places if name in used)])
        write_dataset(target, [store.source(places[name], name, {"lists": True}) for name in names])
    return reader.notices()


class _SentenceReader:
    """Splits a file into sentences, and notes the lines that it leaves out."""

    def __init__(self, path: Path, layout: ConllLayout) -> None:
        self._path, self._layout = path, layout
        self._wordless = 0
        self._first_wordless = 0

    def sentences(self) -> Iterator[Sentence]:
        layout = self._layout
        words = layout.names.index(WORDS)
        sentence: Sentence = []
        start = size = 0
        for number, line in enumerate(_lines(self._path), 1):
            if not line.strip() or line.startswith(DOCUMENT_START):
                if sentence:
                    yield sentence
                sentence = []
                continue
            # Within a sentence, `#hashtag` alone is a word that has lost its tag.
            if layout.is_comment(line) and (not sentence or line.startswith("# ")):
                continue
            fields = self._fields(number, line)
            if not fields[words].strip():
                self._wordless += 1
                self._first_wordless = self._first_wordless or number
            elif layout.is_a_word(fields):
                if not sentence:
                    start, size = number, 0
                sentence.append(fields)
                size += len(line)
                if size > LONGEST_SENTENCE:
                    raise TooLarge(
                        f"The sentence that begins on line {start} is longer than the limit of {LONGEST_SENTENCE:,} "
                        "characters. Put an empty line after each sentence."
                    )
        if sentence:
            yield sentence

    def notices(self) -> list[Notice]:
        if not self._wordless:
            return []
        more = f" So were {self._wordless - 1:,} more such lines." if self._wordless > 1 else ""
        detail = f"Line {self._first_wordless} has a tag but no word, and was left out.{more}"
        return [Notice(code="words_missing", detail=detail)]

    def _fields(self, number: int, line: str) -> list[str]:
        names = self._layout.names
        fields = self._layout.fields(line)
        if len(fields) == len(names) and fields[names.index(TAGS)]:
            return fields
        fault = "has no tag"
        if len(fields) not in (1, len(names)):
            fault = f"has {len(fields):,} fields, where most lines have {len(names)}"
        raise InvalidDataset(
            f"Line {number} of the CoNLL file {fault}: {line[:100]!r}. Mend it, or upload the file with conll=false if "
            "it is a table."
        )


def _layout_of(path: Path) -> ConllLayout:
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(_SAMPLE_CHARACTERS)
    lines = head.split("\n")
    if len(head) == _SAMPLE_CHARACTERS and len(lines) > 1:
        del lines[-1]  # it is cut off
    return find_layout(lines)


def _lines(path: Path) -> Iterator[str]:
    """Read the lines without their ends. DOS ends a file with a character of its own."""
    with path.open(encoding="utf-8-sig") as file:
        number = 0
        while line := file.readline(LONGEST_SENTENCE + 1):
            number += 1
            if len(line) > LONGEST_SENTENCE:
                raise TooLarge(f"Line {number} is longer than the limit of {LONGEST_SENTENCE:,} characters.")
            yield line.rstrip("\n\x1a")


def _blocks(sentences: Iterator[Sentence]) -> Iterator[list[Sentence]]:
    block, size = [], 0
    for sentence in sentences:
        block.append(sentence)
        size += sum(len(field) + 1 for row in sentence for field in row)
        if size > _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block
