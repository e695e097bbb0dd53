"""Turns an ONNX graph into a torch module."""
