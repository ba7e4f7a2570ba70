"""What steps are made of: the weight-free model, its files, its index and what can be known about it."""
