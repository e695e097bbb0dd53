"""Fits a spec to a model and its data: what can train, which losses apply, and what feeds them."""
