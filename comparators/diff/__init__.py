"""What differs between two models, found without running them."""
