"""The in-memory form of a model, and everything that analyses or changes it.

Each layer imports only from those after it: passes → rewriter → io → Graph → analysis → ir → weights. Code outside a
sub-package imports only the names that its `__init__.py` lists. `dtypes`, `protos` and `ort` serve all layers.

The project's own terms are defined in the classes that introduce them: *skeleton* in `Graph`, *stub* in
`weights.WeightStore`, *span* in `weights.Span`, and *index*, *scope* and *port* in the `ir` classes of those names.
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
