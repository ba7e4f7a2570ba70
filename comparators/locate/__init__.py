"""Find the node where two models or backends diverge."""
