"""One module for each command of `chanwise`, with its `add_to(commands)`."""
