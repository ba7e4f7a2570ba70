"""Steps that import a model from a training framework."""
