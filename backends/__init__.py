"""From a graph to code. `lowering` and `plan` know no processor; each target brings its kernels."""
