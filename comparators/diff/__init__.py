"""Find the differences between two models without running them."""
