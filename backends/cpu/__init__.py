"""The TVM back end for CPUs."""
