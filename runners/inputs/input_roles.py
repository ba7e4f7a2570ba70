"""The roles of a model's inputs, as `inspect` shows them."""

from __future__ import annotations

from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.input_uses import analyze_for_feeds, find_uses
from onnxchain.runners.inputs.recurrence.recurrence import find_recurrence
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.roles.role import Role


def input_roles(graph: Graph) -> dict[str, Role]:
    """Return the role of each input that has a known one."""
    roles = {}
    for name, use in find_uses(analyze_for_feeds(graph), {}).items():
        if use.masks:
            roles[name] = use.masks[0]
        elif use.is_position:
            roles[name] = Role("positions", "its name and type")
        elif use.rows and len(use.rows) > 2:
            roles[name] = Role("tokens", f"it indexes a table of {len(use.rows):,} rows")
    decoder = find_recurrence(graph, Inputs()).decoder
    cache = decoder.cache.items() if decoder else ()
    return roles | {name: Role("cache", "an output of its name and shape", source) for name, source in cache}
