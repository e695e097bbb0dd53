"""Stored files, by content hash, on a disk or in a bucket."""
