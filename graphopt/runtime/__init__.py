"""Loads and calls saved models. Imports neither torch nor TVM."""
