"""A PyTorch module as one side of a check. torch is imported only when there is such a module."""
