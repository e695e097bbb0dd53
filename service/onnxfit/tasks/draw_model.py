"""Writes a model's graph as a listing, as DOT or as SVG."""

from pathlib import Path

from onnxfit.drawing.dot import to_dot
from onnxfit.drawing.svg import to_svg
from onnxfit.graph.views.listing import listing_of
from onnxfit.graph.views.notation import read_outline
from onnxfit.graph.views.picture import picture_of


def run(file: Path, format: str, scratch: Path) -> Path:
    model = read_outline(file)
    text = listing_of(model) if format == "text" else {"dot": to_dot, "svg": to_svg}[format](picture_of(model))
    path = scratch / "graph"
    path.write_text(text, encoding="utf-8")
    return path
