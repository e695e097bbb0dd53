"""ONNX files: load, check, find the weights and write them back. No torch."""
