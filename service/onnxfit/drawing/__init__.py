"""Pictures of boxes and edges, as DOT and as SVG. It knows nothing of ONNX or torch, and needs no Graphviz."""
