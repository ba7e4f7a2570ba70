"""`FreezeDefaults`: make constants of the inputs that have a default."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxchain.arguments import as_list
from onnxchain.errors import listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import edits
from onnxchain.name_patterns import by_name


@dataclass(frozen=True)
class FreezeDefaults(CheckedTransform):
    """Make constants of the inputs that have a default, such as weights that an exporter has listed as inputs.

    They can then be folded, and no longer be fed.
    """

    names: Sequence[str] | None = None
    """The names or patterns of the inputs to freeze. The default is all that have a default."""

    def transform(self, graph: Graph) -> None:
        main = graph.index.main
        defaults = [tensor.name for tensor in main.inputs if tensor.is_stored]
        patterns = dict.fromkeys(as_list(self.names), True)
        frozen = by_name(patterns, defaults, "the model has no input {} with a default.") if patterns else defaults
        edits.allow_unlisted_initializers(graph.index)
        chosen = set(frozen)
        edits.set_inputs(main, [port for port in main.input_ports if port.tensor.name not in chosen])
        graph.notes.append(f"froze {listed(frozen, 3)}" if frozen else "found no input with a default")


freeze_defaults = immediate(FreezeDefaults)
