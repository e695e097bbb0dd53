"""Retrain an ONNX model, and change nothing but its numbers."""

__version__ = "0.1.0"
