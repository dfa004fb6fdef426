"""Fuses blocks of an unedited model: in eager mode for `accelerate`, and under `torch.compile` for `enable()`."""
