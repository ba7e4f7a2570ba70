"""What can be known of a graph's tensors without running it: types, symbolic shapes and constant values."""
