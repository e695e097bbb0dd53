"""The compiled step on a GPU: trace it, have Inductor compile it in another process, cache it and load it."""
