"""Decoding as a rewrite: from a forward pass, the graphs that write one token at a time."""
