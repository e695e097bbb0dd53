"""Runs steps, eagerly or compiled, and decides when to change over."""
