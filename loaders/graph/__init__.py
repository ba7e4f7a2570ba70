"""The in-memory form of a model, and everything that analyses or changes it.

Imports go passes → rewriter → io → Graph → analysis → ir → weights. Code outside a sub-package imports only the names
that its `__init__.py` lists. `dtypes`, `protos` and `ort` are plain helpers for all of them.
"""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.edit_session import EditSession as EditSession
    from onnxchain.loaders.graph.graph import (
        Graph as Graph,
        GraphSize as GraphSize,
        Origin as Origin,
        graph_size as graph_size,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
