"""Matches a model's output to a target in the data. The losses share these parts to say what fits them."""
