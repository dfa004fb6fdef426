"""Checking and timing problems, for `chanwise bench`, `chanwise check` and `chanwise.torch.profile`."""
