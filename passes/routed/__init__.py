"""How feed-forward layers are refitted, for the `experts` and `prune` passes."""
