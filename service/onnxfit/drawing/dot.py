"""Writes a picture in DOT, Graphviz's language."""

from collections.abc import Iterator, Mapping

from onnxfit.drawing.picture import FAINT_INK, INK, LINE, PAPER, Box, Picture
from onnxfit.drawing.text import caption, shortened
from onnxfit.user_text import printable

_LONGEST_TOOLTIP = 1000  # Graphviz refuses strings past 16 kB


def to_dot(picture: Picture) -> str:
    ids = {box: f"n{number}" for number, box in enumerate(picture.walk())}
    lines = [
        f"digraph {_quoted(caption(picture.title))} {{",
        f'  graph [fontname="Helvetica", fontsize=11, fontcolor="{FAINT_INK}", ranksep=0.3]',
        f'  node [shape=box, style=filled, fontname="Helvetica", fontsize=11, fontcolor="{INK}", height=0.3]',
        f'  edge [color="{LINE}", arrowsize=0.7, fontname="Helvetica", fontsize=9, fontcolor="{FAINT_INK}"]',
        *_statements(picture, ids, "  "),
        "}\n",
    ]
    return "\n".join(lines)


def _statements(picture: Picture, ids: Mapping[Box, str], indent: str) -> Iterator[str]:
    for box in picture.boxes:
        if box.insets:
            yield from _cluster(box, ids, indent)
        else:
            yield indent + _node(box, ids)
    for edge in picture.edges:
        label = f" [label={_quoted(caption(edge.label))}]" if edge.label else ""
        yield f"{indent}{ids[edge.source]} -> {ids[edge.target]}{label}"


def _cluster(box: Box, ids: Mapping[Box, str], indent: str) -> Iterator[str]:
    yield f"{indent}subgraph cluster_{ids[box]} {{"
    yield f'{indent}  graph [label="", style=filled, fillcolor="{box.tone.fill}", color="{box.tone.border}"]'
    yield f"{indent}  {_node(box, ids)}"
    for number, inset in enumerate(box.insets):
        yield f"{indent}  subgraph cluster_{ids[box]}_{number} {{"
        yield f'{indent}    graph [label={_quoted(caption(inset.title))}, fillcolor="{PAPER}"]'
        yield from _statements(inset, ids, indent + "    ")
        yield f"{indent}  }}"
    yield f"{indent}}}"


def _node(box: Box, ids: Mapping[Box, str]) -> str:
    label = _quoted(*map(caption, (box.title, *box.lines)))
    attributes = [f"label={label}", f'fillcolor="{box.tone.fill}"', f'color="{box.tone.border}"']
    if box.terminal:
        attributes.append('style="filled,rounded"')
    if box.tooltip:
        attributes.append(f"tooltip={_quoted(shortened(printable(box.tooltip), _LONGEST_TOOLTIP))}")
    return f"{ids[box]} [{', '.join(attributes)}]"


def _quoted(*lines: str) -> str:
    """Quote lines as one DOT string. Graphviz reads both backslash escapes and HTML entities in it."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
