"""The rules of `Simplify`, and the work list that applies them."""
