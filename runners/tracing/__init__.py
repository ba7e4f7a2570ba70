"""Running a model a window of nodes at a time, with its inner tensors exposed."""
