"""Fits a spec to a model and its data: what can train, which losses apply, and what feeds them.

Start at `planner.make_plan`. Its result is the `Plan` of `plan.py`, whose rows are the `Examples` of `examples.py`.
"""
