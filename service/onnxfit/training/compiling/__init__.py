"""From a step to machine code: trace it, compile it in another process, cache it, load it and replay it."""
