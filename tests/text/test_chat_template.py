"""A chat template is an upload. It writes what transformers would, and can do nothing else."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from onnxfit.data import chat_template
from onnxfit.data.chat_template import ChatTemplate, TemplateFailed

MESSAGES = [{"role": "user", "content": " <b>é</b> {{ 7 * 7 }} "}, {"role": "assistant", "content": "a</think>b"}]


def rendered(source):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES, [{"name": "ü<"}], True).text


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{% for m in messages %}\n"
        "  {% if loop.first %}\n{{ m['content'].strip() }}\n{% endif %}\n{% endfor %}",
        "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}"
        "{% set ns.n = ns.n + 1 %}{% break %}{% endfor %}{{ ns.n }}",
        "{{ tools | tojson }}{{ tools | tojson(indent=2) }}{% for k, v in tools[0].items() %}{{ k ~ v }}{% endfor %}",
        "{{ messages[-1].content.split('</think>')[-1] }}"
        "{{ messages[0].missing is defined }}{{ add_generation_prompt }}",
        "{% macro show(m) %}{{ m.get('role') | upper }}{% endmacro %}"
        "{%- generation -%} {{ show(messages[1]) }} {%- endgeneration %}",
    ],
)
def test_it_writes_what_transformers_does(source):
    options = {"tools": [{"name": "ü<"}], "add_generation_prompt": True, "bos_token": "<s>"}
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=source, **options)

    assert rendered(source) == expected


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("{{ messages.__class__ }}", "may not use the attribute '__class__'"),
        ("{{ messages | attr('__class__') }}", "may not use"),
        ("{{ '{0.__class__}'.format(messages) }}", "may not use"),
        ("{{ raise_exception.__globals__ }}", "may not use"),
        ("{{ dict.mro() }}", "may not use"),
        ("{{ messages.pop() }}", "may not use"),
        ("{{ lipsum() }}", "undefined"),
        ("{% include 'notes.txt' %}", "no loader"),
        ("{% import 'notes.txt' as notes %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for _ in range(99999) %}{{ 'a' * 1000 }}{% endfor %}", "more than 16,777,216 characters"),
        ("{{ 'a' * 2 ** 60 }}", "too much memory"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for m in messages %}", "Unexpected end"),
    ],
)
def test_it_reaches_no_file_or_attribute_and_says_what_went_wrong(source, said, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("private")
    monkeypatch.chdir(tmp_path)

    with pytest.raises(TemplateFailed, match=said):
        rendered(source)


@pytest.mark.parametrize(
    "source", ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "{{ 9 ** (9 ** 9) }}"]
)
def test_an_endless_one_is_stopped(source, monkeypatch):
    monkeypatch.setattr(chat_template, "MOST_SECONDS", 0.2)

    with pytest.raises(TemplateFailed, match="takes more than"):
        rendered(source)
