"""Tells a CoNLL file from a table, and finds which of its columns has the words and which the tags."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

WORDS, TAGS = "words", "tags"
DOCUMENT_START = "-DOCSTART-"
NOTHING = "_"

_NAME = re.compile(r"\.(conll\w*|iob2?|bio|bioes|bmes)(\.txt)?(\.gz)?\Z", re.IGNORECASE)
_BLANKS = re.compile(r"[ \t]+")  # other spaces, such as the no-break one, may be within a word
_ENTITY_TAG = re.compile(r"O|[BIESLUM]-[^\W\d]\S*")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U has 1-2 for a contraction, and 1.1 for an elided word
_ASSIGNMENT = re.compile(r"#\s*[\w.]+ = ")
_CONLL_U = ("", WORDS, "lemmas", TAGS, "xpos", "feats", "heads", "deprels", "deps", "misc")
# What stands between the word and its tag in the shared tasks of 2000 to 2003, by the number of columns.
_BETWEEN = {3: ["pos"], 4: ["pos", "chunks"], 5: ["lemmas", "pos", "chunks"]}

Sentence = list[list[str]]


@dataclass(frozen=True)
class ConllLayout:
    """How a CoNLL file's lines are split, and what their fields are."""

    has_tabs: bool
    names: tuple[str, ...]  # of each field; that of the words' numbers is empty
    has_entities: bool  # whether the tags are like `O` and `B-PER`
    is_evident: bool  # whether the content alone shows that it is CoNLL

    def fields(self, line: str) -> list[str]:
        """Split a line. A word may hold spaces where tabs separate the fields, and a stray line may have spaces."""
        for fields in (_split(line, self.has_tabs), _BLANKS.split(line.strip(" \t"))):
            if len(fields) == len(self.names):
                return fields
        # Some corpora tag a space as if it were a word.
        if line[0] in " \t" and len(fields) + 1 == len(self.names):
            return ["", *fields]
        return _split(line, self.has_tabs)

    def is_comment(self, line: str) -> bool:
        """Whether a line is a comment. `#` and `#hashtag` are words, if a tag follows them."""
        if not line.startswith("#"):
            return False
        fields = self.fields(line)
        if len(fields) != len(self.names) or not self.names[0] or _ASSIGNMENT.match(line):
            return True
        if self.has_tabs and "\t" not in line:
            return not _ENTITY_TAG.fullmatch(fields[self.names.index(TAGS)])
        return self.has_entities and line.startswith("# ") and not _ENTITY_TAG.fullmatch(fields[self.names.index(TAGS)])

    def is_a_word(self, fields: list[str]) -> bool:
        """Whether a line has a word of its own, unlike CoNLL-U's contractions and elided words."""
        return bool(self.names[0]) or fields[0].isdecimal() or not _WORD_NUMBER.fullmatch(fields[0])


def has_conll_name(name: str) -> bool:
    return bool(_NAME.search(name))


def find_layout(lines: list[str]) -> ConllLayout:
    """Find the layout from a file's first lines, which have no line ends."""
    plain = [line for line in lines if not line.startswith(("#", DOCUMENT_START))]
    if not any(map(str.strip, plain)):
        plain = [line for line in lines if not line.startswith(DOCUMENT_START)]
    filled = [line for line in plain if line.strip()]
    has_tabs = 2 * sum("\t" in line for line in filled) > len(filled)
    groups = groupby(plain, key=lambda line: bool(line.strip()))
    sentences = [[_split(line, has_tabs) for line in group] for is_filled, group in groups if is_filled]
    widths = Counter(len(row) for sentence in sentences for row in sentence)
    width = max(2, widths.most_common(1)[0][0]) if widths else 2
    rows = [row for sentence in sentences for row in sentence if len(row) == width]
    is_regular = _is_nearly_all(len(rows), len(filled))

    is_numbered = width > 2 and _are_numbered(sentences)
    if is_numbered and width == len(_CONLL_U):
        has_marks = any(NOTHING in row for row in rows) and (len(sentences) > 1 or lines[0].startswith("#"))
        return ConllLayout(has_tabs, _CONLL_U, has_entities=False, is_evident=is_regular and has_marks)

    places = range(is_numbered, width)
    of_entities = [place for place in places if _are_entity_tags([row[place] for row in rows])]
    tags = of_entities[-1] if of_entities else width - 1
    words = next(place for place in places if place != tags)
    names = [f"column_{place + 1}" for place in range(width)]
    if (words, tags) == (0, width - 1) and width in _BETWEEN:
        names[1:-1] = _BETWEEN[width]
    names[words], names[tags] = WORDS, TAGS
    if is_numbered:
        names[0] = ""
    # A table has a header where a CoNLL file has its first tag.
    is_tagged = bool(of_entities) and len(sentences) > 1 and bool(_ENTITY_TAG.fullmatch(rows[0][tags]))
    has_documents = any(line.startswith(DOCUMENT_START) for line in lines[:1])
    return ConllLayout(has_tabs, tuple(names), bool(of_entities), has_documents or (is_regular and is_tagged))


def _split(line: str, has_tabs: bool) -> list[str]:
    if has_tabs:
        return [field.strip(" ") for field in line.rstrip(" \t").split("\t")]
    return _BLANKS.split(line.strip(" \t"))


def _are_numbered(sentences: list[Sentence]) -> bool:
    """Whether each line begins with its word's number in the sentence."""
    counting = 0
    for sentence in sentences:
        numbers = [row[0] for row in sentence if row[0].isdecimal() or not _WORD_NUMBER.fullmatch(row[0])]
        first = 0 if numbers[:1] == ["0"] else 1
        counting += numbers == [str(number) for number in range(first, first + len(numbers))]
    return _is_nearly_all(counting, len(sentences))


def _are_entity_tags(cells: list[str]) -> bool:
    """Whether cells are tags such as `B-PER`, among words that are outside of any entity."""
    tags = [cell for cell in cells if _ENTITY_TAG.fullmatch(cell)]
    has_both_kinds = ("O" in tags and len(set(tags)) > 1) or {"B", "I"} <= {tag[0] for tag in tags}
    return has_both_kinds and _is_nearly_all(len(tags), len(cells))


def _is_nearly_all(count: int, total: int) -> bool:
    """A few lines may be at fault, so that they are refused by their numbers and do not make the file a table."""
    return count > 0 and count >= 0.9 * total
