"""Enforces the limits on a model's tensor sizes, node count and loop trips."""
