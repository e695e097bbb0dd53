"""Holds a model to the limits on tensor sizes, nodes and loop trips."""
