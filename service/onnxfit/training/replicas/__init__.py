"""One job on several processes. Each takes its share of every batch, and all make the same update."""
