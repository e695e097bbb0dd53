"""The standard's attention operators, and rotary position embeddings."""
