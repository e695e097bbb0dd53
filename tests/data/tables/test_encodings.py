import bz2
import gzip
import lzma
import pickle
import random
import tracemalloc

import pytest

from onnxfit.data.tables.text_file import as_utf8, head_of, is_text
from onnxfit.errors import InvalidDataset
from tests.data.files import assert_same

WESTERN = [
    *("größe", "é", "€ 5", "°C", "µg/m³", "Ñandú", "“so”", "½", "naïve", "ÉTÉ", "£", "São Paulo", "\u2013", "±", "Fuß"),
    *("a", "plain", "?", "#N/A", "$5", "", "+AGE-", "~{ab~}", "PAR1", "MZ", "ID3", "OTTO", '<meta charset="cp1252">'),
]
OTHER = ["日本語", "名前", "上", "Привет", "😀", "Łódź", "ελ", "한글"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
MEGABYTES_OF_ASCII = "x,y\n" + "1234567,plain\n" * 300_000


@pytest.fixture
def decode(tmp_path):
    """Gives the text that some bytes are read as, and the codes of the warnings."""

    def decode(content):
        (source := tmp_path / "upload").write_bytes(content)
        assert is_text(head_of(source))
        path, notices = as_utf8(source, tmp_path, None)
        return path.read_bytes().decode("utf-8-sig"), [notice.code for notice in notices]

    return decode


def short_table(chance, words):
    words = chance.sample(words, chance.randint(1, 3))
    delimiter, end, width = chance.choice(",;\t|"), chance.choice(["\n", "\r\n", "\r"]), chance.randint(1, 3)
    lines = []
    for _ in range(chance.choice([2, 2, 3, 10, 40])):
        cells = [chance.choice([*words, str(chance.randint(0, 999))]) for _ in range(width)]
        lines.append(delimiter.join(cells))
    return end.join(lines) + chance.choice(["", end])


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_short_and_awkward_tables_are_read_as_they_were_written(decode, encoding):
    chance = random.Random(encoding)
    is_unmarked = encoding in ("utf-16-le", "utf-16-be")
    for _ in range(300):
        text = short_table(chance, WESTERN if is_unmarked or encoding == "cp1252" else WESTERN + OTHER)
        if is_unmarked and len(text) < 5:  # too short to tell
            continue
        warnings = ["encoding_assumed"] if encoding == "cp1252" and not text.isascii() else []

        assert decode(text.encode(encoding)) == (text, warnings)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_read_in_any_script_or_refused_but_never_misread(read, decode, encoding):
    chance, refused = random.Random(encoding), 0
    for _ in range(300):
        text = short_table(chance, WESTERN + OTHER)
        content = text.encode(encoding)
        if is_text(content):
            assert decode(content) == (text, [])
        else:
            refused += 1

    assert refused < 15
    assert_same(read("名前\t年齢\n上田\t31\n山下\t42\n".encode(encoding)), {"名前": ["上田", "山下"], "年齢": [31, 42]})


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("last", ["1,café", "1,é\n2,b\n"])
def test_the_only_accent_may_come_after_megabytes(decode, encoding, last):
    text = MEGABYTES_OF_ASCII + last
    read, warnings = decode(text.encode(encoding))

    assert (read[-20:], len(read)) == (text[-20:], len(text))
    assert warnings == ["encoding_assumed"] * (encoding == "cp1252")


@pytest.mark.parametrize("before", [2**12 - 1, 2**20 - 2, 2**20 - 1, 2**20])
def test_a_letter_may_lie_across_two_chunks(decode, before):
    text = "x\n".ljust(before, "a") + "€" * 9000

    assert decode(text.encode()) == (text, [])


def test_clean_utf8_is_neither_copied_nor_held_in_memory(tmp_path):
    (source := tmp_path / "upload").write_bytes((MEGABYTES_OF_ASCII * 8 + "1,é\n").encode())
    tracemalloc.start()
    try:
        assert as_utf8(source, tmp_path, None) == (source, [])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < source.stat().st_size / 4


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("x\né\n".encode() + b"\xe9\n", 3),
        ("x\né\n".encode() + b"\xc3", 3),
        ("x\n".encode("utf-8-sig") + b"caf\xe9\n", 2),
        (("é," + MEGABYTES_OF_ASCII).encode() + b"1,\xff\n", 300_002),
        ((MEGABYTES_OF_ASCII + "1,日本\n").encode() + b"1,\xe6\x97\n", 300_003),
    ],
    ids=["tiny", "cut short", "with a mark", "late damage", "late letters"],
)
def test_damaged_utf8_is_refused_with_its_line(decode, content, line):
    with pytest.raises(InvalidDataset, match=f"Line {line} is not valid utf-8"):
        decode(content)


def test_utf8_that_is_damaged_before_its_first_accent_gets_a_warning(decode):
    assert decode(b"x\n\xe9\n" + "é\n".encode()) == ("x\né\nÃ©\n", ["encoding_assumed"])


@pytest.mark.parametrize("text", ["x,y\n1,2\n\x1a", "x,y\n" + "1,a\n" * 99 + "1,\0\x01\n", "x\né\x07\n"])
def test_a_stray_control_character_does_not_make_a_text_binary(decode, text):
    assert decode(text.encode()) == (text, [])


@pytest.mark.parametrize(
    ("cell", "encoding"), [("日本", "shift_jis"), ("日本", "iso2022_jp"), ("Ж", "cp1251"), ("\x1b[0mok", "utf-8")]
)
def test_a_named_encoding_is_taken_at_its_word(read, cell, encoding):
    assert_same(read(f"x,y\n1,{cell}\n".encode(encoding), encoding=encoding), {"x": [1], "y": [cell]})
    assert not read.warnings


@pytest.mark.parametrize(
    "content",
    [
        random.Random(0).randbytes(5000),
        bytes(5000),
        pickle.dumps({"x": [1, 2, 3]}),
        bz2.compress(b"x\n1\n" * 99),
        lzma.compress(b"x\n1\n" * 99),
        gzip.compress(bytes(range(256))),
        b"\x89HDF\r\n\x1a\n" + bytes(99),
    ],
    ids=["noise", "zeros", "pickle", "bzip2", "xz", "gzipped bytes", "HDF5"],
)
def test_a_binary_file_is_in_no_supported_format(read, content):
    with pytest.raises(InvalidDataset) as refusal:
        read(content)

    assert refusal.value.code == "unsupported_format"
