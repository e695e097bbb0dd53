"""Reads a quantised model as a float one that rounds.

`float_form` rewrites a program so that all else in onnxfit sees ordinary layers with float weights. `operators` has the
float form of each quantised operator, `operands` finds the real numbers behind its integers, and `tensors` reads and
encodes stored ones. `ownership` settles which of the file's scales and zero points training may change.
"""
