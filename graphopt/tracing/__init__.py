"""From a PyTorch model and its samples to a graph and a signature."""
