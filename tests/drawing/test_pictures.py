import random
import shutil
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from onnxfit.drawing import layers, svg
from onnxfit.drawing.dot import to_dot
from onnxfit.drawing.layers import TooLargeToDraw, layered
from onnxfit.drawing.picture import Box, Edge, Picture
from onnxfit.drawing.placement import place
from onnxfit.drawing.svg import to_svg

AWKWARD = {
    '"]; x -> y [a="': '"]; x -> y [a="',
    "</text><script>a()</script>": "</text><script>a()</script>",
    "\\N &lt; ]]> ends in \\": "\\N &lt; ]]> ends in \\",
    "a\0\n\x1b\ufffe\u202e重み": "a\\x00\\n\\x1b\\ufffe\\u202e重み",
}


def texts(drawing):
    return [each.text for each in ElementTree.fromstring(drawing).findall(".//{*}text")]


def named_everywhere(name):
    inner = Picture(name, [Box(name)])
    first, second = Box(name, [name], tooltip=name), Box("second", insets=[inner])
    return Picture(name, [first, second], [Edge(first, second, name)])


def chain(length):
    boxes = [Box(str(number)) for number in range(length)]
    return Picture("chain", boxes, [Edge(*pair) for pair in pairwise(boxes)])


@pytest.mark.parametrize(("name", "shown"), AWKWARD.items(), ids=range(len(AWKWARD)))
def test_any_name_stays_text_in_svg(name, shown):
    drawing = to_svg(named_everywhere(name))

    assert texts(drawing).count(shown) == 5
    tags = {each.tag.partition("}")[2] for each in ElementTree.fromstring(drawing).iter()}
    assert tags == {"svg", "title", "g", "rect", "path", "text"}


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed, so no DOT is parsed")
@pytest.mark.parametrize(("name", "shown"), AWKWARD.items(), ids=range(len(AWKWARD)))
def test_any_name_stays_text_for_graphviz(name, shown):
    picture = named_everywhere(name)
    picture.title, picture.boxes[0].tooltip = "plain", ""  # Graphviz's own SVG writer mangles these two

    drawn = subprocess.run(["dot", "-Tsvg"], input=to_dot(picture).encode(), capture_output=True, check=True)

    assert sorted(texts(drawn.stdout)) == sorted([shown] * 5 + ["second"])


def test_dot_escapes_what_would_end_a_string():
    assert r'label="a\"\\\n&amp;\\x00"' in to_dot(Picture("", [Box('a"\\', ["&\0"])]))


@pytest.mark.parametrize("seed", range(20))
def test_nothing_overlaps_and_every_edge_runs_down_to_its_target(seed):
    draw = random.Random(seed)
    boxes = [Box(str(number)) for number in range(40)]
    pairs = [sorted(draw.sample(range(40), 2)) for _ in range(70)]
    edges = [Edge(boxes[source], boxes[target], draw.choice(["", "label"])) for source, target in pairs]
    rows = layered(edges)
    slots = [slot for row in rows for slot in row]
    for slot in slots:
        slot.width, slot.height = draw.uniform(0, 200), draw.uniform(0, 60)

    width, height = place(rows)

    for row in rows:
        assert all(left.x + left.width / 2 < right.x - right.width / 2 for left, right in pairwise(row))
    found = []
    for slot in slots:
        assert slot.x + slot.width / 2 <= width
        assert slot.y + slot.height / 2 <= height + 1e-6
        for upper in slot.above:
            assert upper.y + upper.height / 2 < slot.y - slot.height / 2
            while not upper.box:
                upper = upper.above[0]
            found += [[int(upper.box.title), int(slot.box.title)]] if slot.box else []
    assert sorted(found) == sorted(pairs)


def test_a_chain_is_a_straight_line():
    place(rows := layered(chain(5).edges))

    assert len({slot.x for row in rows for slot in row}) == 1


def test_an_empty_picture_is_valid():
    assert texts(to_svg(Picture(""))) == []


def test_too_many_boxes_are_refused_in_favour_of_dot():
    picture = chain(svg.MOST_BOXES + 1)

    with pytest.raises(TooLargeToDraw, match=r"10,001 boxes.*DOT"):
        to_svg(picture)
    assert to_dot(picture).count("->") == svg.MOST_BOXES


def test_too_many_long_edges_are_refused_in_favour_of_dot(monkeypatch):
    monkeypatch.setattr(layers, "MOST_SLOTS", 500)
    picture = chain(50)
    picture.edges += [Edge(box, picture.boxes[-1]) for box in picture.boxes[:-1]]

    with pytest.raises(TooLargeToDraw, match=r"500 times.*DOT"):
        to_svg(picture)
