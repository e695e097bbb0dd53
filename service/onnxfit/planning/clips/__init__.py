"""Plans for a model that takes audio: targets for its frames, and clips that run at their own lengths."""
