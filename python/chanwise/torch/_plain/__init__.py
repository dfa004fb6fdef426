"""`plain`: the way back from our layers to those of PyTorch."""
