"""CoNLL files, as the shared tasks and treebanks write them."""

import gzip
import json

import pytest

from onnxfit.data.tables import conll
from onnxfit.errors import InvalidDataset, InvalidInput, TooLarge

WORDS = [["#", "Ada", "Lovelace", "said", '"', "1", '"'], ["#maths", "in", "Zürich", "NA", ",", "'"], ["{", "}"]]
TAGS = [["O", "B-PER", "I-PER", "O", "O", "O", "O"], ["B-topic", "O", "B-LOC", "O", "O", "O"], ["O", "O"]]
CONLL_U = """# newdoc id = a
# text = Vámonos al mar
1-2\tVámonos\t_\t_\t_\t_\t_\t_\t_\t_
1\tVamos\tir\tVERB\t_\t_\t0\troot\t_\t_
2\tnos\tyo\tPRON\t_\t_\t1\tobj\t_\t_
2.1\tya\tya\tADV\t_\t_\t_\t_\t_\t_
3\t10 000\t10 000\tNUM\t_\t_\t1\tobl\t_\t_

# text = #
1\t#\t#\tSYM\t_\t_\t0\troot\t_\t_

"""


def written(line="{word}\t{tag}", between="\n\n"):
    sentences = (zip(words, tags, strict=True) for words, tags in zip(WORDS, TAGS, strict=True))
    return between.join("\n".join(line.format(word=word, tag=tag) for word, tag in pairs) for pairs in sentences)


@pytest.fixture
def lists(read):
    def lists(content, **options):
        columns = read(content, **options)
        assert all("lists" in column.facts for column in read.dataset.columns.values())
        return {name: [json.loads(cell) for cell in cells] for name, cells in columns.items()}

    return lists


@pytest.mark.parametrize(
    "content",
    [
        written(),
        written("{word} {tag}") + "\n",
        written("{word}   {tag} "),
        written("{tag}\t{word}"),
        written(between="\n\t\n"),
        written(between="\n \n\n\n"),
        written().replace("\n", "\r\n"),
        written().replace("\n", "\r"),
        written().replace("said\t", "said "),
        written().encode("utf-8-sig"),
        written().encode("utf-16"),
        written().encode("cp1252"),
        gzip.compress(written().encode()),
        "-DOCSTART- O\n\n" + written("{word} {tag}", "\n\n-DOCSTART- O\n\n"),
        "# newdoc\n" + written("{word} {tag}", "\n\n# text = a b\n# comment\n"),
        "# newdoc\n" + written(between="\n\n# comment\n"),
        "# id 1f3\tdomain=en\n" + written("{word} _ _ {tag}", "\n\n# id 2a domain=en\n"),
    ],
    ids=range(17),
)
def test_it_is_known_by_its_content_however_it_is_written(lists, content):
    assert lists(content) == {"words": WORDS, "tags": TAGS}


def test_the_columns_of_conll_2003_are_named(lists):
    columns = lists("-DOCSTART- -X- -X- O\n\n" + written("{word} NN B-NP {tag}"))

    assert list(columns) == ["words", "tags", "pos", "chunks"]
    assert (columns["words"], columns["tags"]) == (WORDS, TAGS)
    assert (columns["pos"][2], columns["chunks"][2]) == (["NN", "NN"], ["B-NP", "B-NP"])


def test_a_treebank_gives_its_words_and_their_universal_tags(lists):
    assert lists(CONLL_U) == {
        "words": [["Vamos", "nos", "10 000"], ["#"]],
        "tags": [["VERB", "PRON", "NUM"], ["SYM"]],
        "lemmas": [["ir", "yo", "10 000"], ["#"]],
        "heads": [["0", "1", "1"], ["0"]],
        "deprels": [["root", "obj", "obl"], ["root"]],
    }


def test_numbers_before_the_words_are_left_out(lists):
    columns = lists("# sent_id = 1\n1\tin\tO\t-\n2\tRome\tB-LOC\tann\n\n1\tNo\tO\t-\n")

    assert columns == {
        "words": [["in", "Rome"], ["No"]],
        "tags": [["O", "B-LOC"], ["O"]],
        "column_4": [["-", "ann"], ["-"]],
    }


def test_other_tags_need_the_name_or_the_option(read, lists):
    content = "# #\nthe DET\ncat NOUN\n\nthe DET\ndog NOUN\n"
    wanted = {"words": [["#", "the", "cat"], ["the", "dog"]], "tags": [["#", "DET", "NOUN"], ["DET", "NOUN"]]}

    assert lists({"train.CoNLL.gz": gzip.compress(content.encode())}) == lists(content, conll=True) == wanted
    assert "words" not in read(content)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("text\tlabel\nfine\tgood\n\nawful\tbad\n\nnice\tgood\n", {}),
        ("1\t2.5\n2\t3.5\n\n1\t4.5\n2\t5.5\n", {}),
        ("ann\tO\nbob\tO\n\ncy\tA\ndi\tAB\n", {}),
        ("ann\tB-12\nbob\tO\n\ncy\tE-5\ndi\tO\n", {}),
        ("word\ttag\n" + "a\tO\nb\tB-x\n\n" * 20, {}),
        ("a\tO\nb\tB-x\n" * 20, {}),
        ("a\tO\nb\tB-x\n\n" * 20, {"conll": False}),
        ({"a.conll": "a\tO\nb\tB-x\n\n" * 20}, {"header": False}),
    ],
    ids=range(8),
)
def test_a_table_stays_a_table(read, content, options):
    assert len(read(content, **options)) == 2
    assert "words" not in read.dataset.columns


@pytest.mark.parametrize(
    ("line", "fault"),
    [("lost", "has no tag: 'lost'"), ("#lost", "has no tag"), ("a\tb\tO", "has 3 fields, where most lines have 2")],
)
def test_a_bad_line_is_refused_by_its_number(read, line, fault):
    with pytest.raises(InvalidDataset, match=f"Line 3 of the CoNLL file {fault}"):
        read(written().replace("Lovelace", f"{line}\nLovelace"))


@pytest.mark.parametrize("line", ["{word}\t{tag}", "{word} {tag}"])
def test_a_tag_without_a_word_is_left_out_with_a_warning(read, lists, line):
    content = written(line).replace("said", line.format(word=" ", tag="O") + "\nsaid")

    assert lists(content) == {"words": WORDS, "tags": TAGS}
    assert read.warnings["words_missing"].startswith("Line 4 ")


def test_limits_and_options(read, lists, monkeypatch):
    assert lists(written(), max_rows=1)["words"] == WORDS[:1]
    with pytest.raises(InvalidInput, match="'header', which does not apply to a CoNLL file"):
        read(written(), conll=True, header=True)
    with pytest.raises(InvalidDataset, match="has no words"):
        read("-DOCSTART- O\n\n")
    with pytest.raises(TooLarge, match="101 fields"):
        read({"a.conll": "a " * 101})
    with pytest.raises(TooLarge, match="MAX_UNPACKED_SIZE"):
        read(written(), most_bytes=100)
    monkeypatch.setattr(conll, "LONGEST_SENTENCE", 30)
    with pytest.raises(TooLarge, match="sentence that begins on line 1 "):
        read(written())
    with pytest.raises(TooLarge, match="Line 2 is longer"):
        read(written().replace("Ada", "a" * 40))


def test_it_joins_other_files_and_json_lines(lists, monkeypatch):
    monkeypatch.setattr(conll, "_BLOCK_CHARACTERS", 10)
    record = {"tags": ["O"], "words": ["7"]}

    columns = lists({"a.txt": written(), "b.conll": "Rome B-LOC", "c.jsonl": json.dumps(record)})

    assert columns == {"words": [*WORDS, ["Rome"], ["7"]], "tags": [*TAGS, ["B-LOC"], ["O"]]}
