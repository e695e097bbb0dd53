"""Alphabets from a model's files, and how texts are spelt with them."""

import io
import json
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from transformers import Wav2Vec2CTCTokenizer

from onnxfit.client.model_folders import companions_beside
from onnxfit.errors import InvalidInput
from onnxfit.graph.upload.zips import unzip_companions
from onnxfit.schemas.vocabularies import MOST_SYMBOLS, is_an_alphabet, parse_vocabulary
from onnxfit.targets.transcripts.alphabet import Alphabet
from tests import decoders
from tests.jobs import predict
from tests.text import tiny as language
from tests.text.tiny import give
from tests.transcripts import tiny

LINES = tiny.texts(8)
DATA = tiny.spoken(LINES)
# Each file, with the classes that it means and its blank.
FILES = {
    "transformers": ('{"<pad>": 0, "|": 1, "A": 2, "B": 3, "C": 4}', "_ abc", 0),
    "fine-tuned": ('{\n"a": 1,\n"b": 2,\n"c": 3,\n"|": 0,\n"[UNK]": 4,\n"[PAD]": 5\n}', " abc?_<>", 5),
    "from 1": ('{"a": 1, "b": 2, "c": 3, " ": 4}', "_abc ", 0),
    "tokens": ("  0\na 1\nb 2\nc 3\n<blk> 4\n", " abc_", 4),
    "dictionary": ("a\nb\nc\n", "_abc ", 0),
    "dictionary from Windows": ("\ufeffa\r\nb\r\nc\r\n\r\n", "_abc ", 0),
    "dictionary with a space": ("a\n \nb\nc", "_a bc", 0),
    "list": ('["a", "b", "c", " ", "<blank>"]', "abc _", 4),
}


@pytest.mark.parametrize(("content", "classes", "blank"), FILES.values(), ids=FILES)
def test_a_vocabulary_file_makes_a_job_ctc(bench, content, classes, blank):
    give(bench, vocabulary=content)
    model = tiny.recogniser(classes=len(classes))

    found = tiny.evaluate(bench, model, DATA)

    wanted = tiny.ctc(predict(model, DATA), tiny.labels_of(LINES, classes), blank)
    assert found.scores.loss == pytest.approx(float(wanted), rel=1e-5)
    assert is_an_alphabet(content.encode(), beside_a_tokenizer=False)


def test_the_padding_token_of_the_config_is_the_blank(bench):
    give(bench, vocabulary={"a": 0, "b": 1, "_": 2, "c": 3, "|": 4}, config={"pad_token_id": 2})

    assert bench.check(tiny.recogniser(), DATA).spec.losses[0].blank == 2


def test_rapidocrs_metadata_has_neither_the_blank_nor_the_space(bench):
    model = tiny.recogniser()
    model.metadata_props.add(key="character", value="a\nb\nc")

    assert bench.check(model, DATA).spec.classes == tiny.CLASSES


def test_texts_are_spelt_and_read_as_transformers_does(tmp_path):
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONI'"]
    (tmp_path / "vocab.json").write_text(json.dumps({symbol: label for label, symbol in enumerate(symbols)}))
    oracle, alphabet = Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", do_lower_case=True), Alphabet(symbols, 0)

    for text in ("ten to one", "It'e Not", "NINE"):
        labels = [alphabet.labels[piece] for piece in alphabet.pieces(text)]
        assert labels == oracle(text).input_ids
        assert alphabet.characters(labels) == text.upper()


@pytest.mark.parametrize(
    ("symbols", "text", "pieces", "words"),
    [
        (["\u2581THE", "\u2581", "\u2581C", "AT", "A", "T", "C", "H", "E"], "the cat a", "_THE _C AT _ A", 3),
        (["HH", "AH", "L", "OW"], "hh ah L OW", "HH AH L OW", 4),
        (["<unk>", "|", "A"], "a <unk>", "A | <unk>", 2),
        ([*"a|{}"], "a|a", "a | a", 1),
        ([*"aAB"], "ab", "a b", None),
    ],
)
def test_pieces_of_words_phonemes_and_special_tokens(symbols, text, pieces, words):
    alphabet = Alphabet(["<blank>", *symbols], 0)

    found = alphabet.pieces(text)

    assert found == pieces.replace("_", "\u2581").split()
    if words:
        assert len(alphabet.words([alphabet.labels[piece] for piece in found])) == words


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": 0, "b": 1,', "not valid JSON"),
        ('{"eng": {"a": 0}, "fra": {"a": 0}}', "for one language"),
        ('{"a": 0, "b": 1000000000}', "from 0"),
        ('{"a": 0, "\\ud800": 1}', "not valid Unicode"),
        ("", "fewer than two"),
        ("a\n" * (MOST_SYMBOLS + 1), "more than"),
    ],
    ids=range(6),
)
def test_a_bad_vocabulary_is_named(bench, content, words):
    give(bench, vocabulary=content)

    with pytest.raises(InvalidInput, match=f"vocabulary file .*{words}"):
        bench.check(tiny.recogniser(), DATA)


def test_a_damaged_vocabulary_is_parsed_or_refused():
    generator, parsed = np.random.default_rng(0), 0
    for content, _, _ in list(FILES.values()) * 300:
        characters = list(content)
        for place in generator.integers(len(characters), size=generator.integers(1, 4)):
            characters[place] = generator.choice(["", "\n", '"', "{", "[", "]", "-", "9" * 30, " ", "\0", ",", "1e3"])
        with suppress(ValueError):
            symbols = parse_vocabulary("".join(characters)).symbols
            assert all(symbol is None or isinstance(symbol, str) for symbol in symbols)
            parsed += 1
    assert parsed > 500


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({"vocab.json": FILES["transformers"][0], "tokenizer.json": "{}"}, "vocab.json"),
        ({"vocab.json": '{"the": 0, "cat": 1}', "tokenizer.json": "{}"}, None),
        ({"tokens.txt": FILES["tokens"][0]}, "tokens.txt"),
        ({"ppocr_keys_v1.txt": "a\nb\nc"}, "ppocr_keys_v1.txt"),
        ({"en_dict.txt": "a\nb", "ka_dict.txt": "c\nd"}, None),
        ({"tokens.txt": "made-up-secret\nanother-one\n"}, None),
        ({"keys.txt": "made-up-secret"}, None),
    ],
)
def test_only_an_alphabet_is_picked_up_from_a_folder_or_a_zip(tmp_path, files, found):
    (folder := tmp_path / "model").mkdir()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in (files | {"model.onnx": ""}).items():
            (folder / name).write_text(content)
            archive.writestr(f"model/{name}", content)
    (tmp_path / "model.zip").write_bytes(buffer.getvalue())

    beside = companions_beside(folder / "model.onnx", folder, None).get("vocabulary")
    zipped = unzip_companions(tmp_path / "model.zip", [], tmp_path, 2**20).get("vocabulary")

    assert [path and path.read_text() for path in (beside, zipped)] == [files.get(found)] * 2


def test_a_language_model_of_characters_is_no_recogniser(bench):
    """Its folder has a vocabulary too, and its cache is of floats, as a signal is."""
    model = decoders.decoder(stored=decoders.weights(len(language.VOCABULARY)))
    characters = {chr(0x4E00 + number): number for number in range(len(language.VOCABULARY))}
    give(bench, tokenizer=language.tokenizer().to_str(), vocabulary=characters)
    lines = [{"text": language.sentence(np.random.default_rng(row))} for row in range(20)]

    assert bench.check(model, language.jsonl(lines)).spec.losses[0].kind == "next_token"
