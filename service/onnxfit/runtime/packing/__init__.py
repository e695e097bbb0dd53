"""Runs the layers that work token by token on a batch's real tokens only.

`tokens.py` moves values between their padded and their packed form, and `passes.py` runs a graph on them.
`training/objective/token_layers.py` finds out for which graphs that leaves the losses as they are.
"""
