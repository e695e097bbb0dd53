"""Converts uploaded files to typed columns on disk, and feeds columns to a model's inputs. It does not use torch."""
