"""Loads and checks ONNX files, finds their weights, and writes them back.

Nothing here imports torch.

Start with `files.OnnxFile`, an opened file, and `ir.Program`, the view of its graph that the other modules read.
"""
