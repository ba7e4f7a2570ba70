"""The rewrite rules of `Simplify`, and the loop that alternates them with constant folding."""
