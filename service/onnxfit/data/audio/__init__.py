"""Audio files: from an upload to a column, and from a column to a model's samples."""
