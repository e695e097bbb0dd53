"""Replicas across machines, placed by Ray Train. They share no files with the worker, and know nothing of the store.

supervisor ── driver ── mailbox ── courier ── rank
"""
