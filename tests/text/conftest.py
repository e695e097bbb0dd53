import pytest

from tests.text.tiny import give, tokenizer


@pytest.fixture
def bench(bench):
    give(bench, tokenizer=tokenizer().to_str())
    return bench
