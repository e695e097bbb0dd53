"""Replicas across machines, as one Ray actor for each rank. They share no files with the worker, and see no store."""
