"""The in-memory form of a graph: nodes and tensors with their links, and the edits that keep those links right."""
