"""What a model's files say about its text. The oracles are the libraries that write them."""

import json

import pytest

from onnxfit.errors import InvalidInput
from onnxfit.graph.configs import TextConfig, read_configs
from tests.model_folders import FILES, PARTS


@pytest.fixture
def read(tmp_path):
    def read(**contents):
        for part, content in contents.items():
            (tmp_path / part).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_configs({part: tmp_path / part for part in contents}).text

    return read


def test_a_model_without_files_says_nothing(read):
    assert read() == read(tokenizer_config={}, config={"eos_token_id": -1}, modules=[]) == TextConfig()


@pytest.mark.parametrize("as_files", [True, False])
def test_it_reads_what_transformers_saves(tmp_path, as_files):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "bare.json").write_text(PARTS["tokenizer"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "bare.json"), eos_token="</s>")
    tokenizer.chat_template = {"default": "é {{ messages }}\n", "tool_use": "{{ tools }}", "rag": "other"}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)

    text = read_configs({part: tmp_path / name for part, (name, _) in FILES.items() if (tmp_path / name).exists()}).text

    assert (text.chat_template, text.tool_template) == ("é {{ messages }}\n", "{{ tools }}")
    assert (text.special_tokens, text.max_length) == (tokenizer.special_tokens_map, None)


def test_where_files_differ_the_one_that_their_library_reads_holds(read):
    old = {"chat_template": "a", "eos_token": {"content": "x"}, "add_bos_token": True, "model_max_length": 512}
    others = {"chat_template": b"b\r\n", "special_tokens_map": {"eos_token": "y", "pad_token": None}}

    assert read(tokenizer_config=old) == TextConfig("a", special_tokens={"eos_token": "x"}, max_length=512)
    assert read(tokenizer_config=old, sentence_bert_config={"max_seq_length": 256}, **others) == TextConfig(
        "b\n", special_tokens={"eos_token": "y"}, max_length=256
    )
    assert read(tokenizer_config=old | {"added_tokens_decoder": {}}, **others).special_tokens == {"eos_token": "x"}


def test_end_tokens_come_from_all_three_files(read):
    genai = {"model": {"eos_token_id": [7, 5]}}

    text = read(config={"eos_token_id": 0}, generation_config={"eos_token_id": [5, 0]}, genai_config=genai)

    assert text.eos_token_ids == (5, 0, 7)


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, "max+mean"),
        ({"word_embedding_dimension": 8}, "mean"),
        ({"pooling_mode": "weightedmean"}, "weightedmean"),
        ({"pooling_mode": ["cls"]}, "first"),
    ],
)
def test_pooling_in_its_old_and_new_forms(read, config, pooling):
    assert read(pooling_config=config).pooling == pooling


@pytest.mark.parametrize(("last", "has_dense"), [("Dense", True), ("Normalize", False)])
def test_a_dense_module_after_the_pooling_is_noted(read, last, has_dense):
    modules = [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling", last)]

    assert read(modules=modules).has_dense is has_dense


@pytest.mark.parametrize(
    ("part", "content", "fault"),
    [
        ("tokenizer_config", b"{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config", [], "tokenizer_config.json is no JSON object"),
        ("tokenizer_config", {"chat_template": "\ud800"}, "a value for `chat_template`"),
        ("chat_template", b"\xff", "chat_template.jinja is not UTF-8"),
        ("pooling_config", {"pooling_mode": 1}, "1_Pooling/config.json has a value for `pooling_mode`"),
        ("modules", {}, "modules.json is no list of JSON objects"),
    ],
)
def test_a_bad_file_is_refused_by_its_name(read, part, content, fault):
    with pytest.raises(InvalidInput, match=fault):
        read(**{part: content})
