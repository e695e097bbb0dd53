"""Draws graphs as DOT and SVG, and curves as SVG. It knows nothing of ONNX or torch, and needs no Graphviz."""
