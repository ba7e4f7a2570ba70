"""Steps that run the model to decide what to change."""
