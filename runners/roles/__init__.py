"""What the inputs and outputs of a model mean, and on what evidence."""
