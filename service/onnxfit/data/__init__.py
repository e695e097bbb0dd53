"""Users' files to typed columns on disk, and columns to a model's inputs. No torch."""
