"""Quantised tensors in torch: how trained ones are rounded (`weights`), and how frozen ones stay small (`compact`)."""
