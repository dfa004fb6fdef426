"""Each operator in PyTorch: its schema, its derivatives and its public function."""
