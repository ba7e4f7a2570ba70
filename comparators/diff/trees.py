"""Name the tree and the node at which an attribute of a tree ensemble has changed."""

from __future__ import annotations

import numpy as np

from onnxchain.errors import counted
from onnxchain.loaders.graph.ir import Node


def tree_change(old: Node, new: Node, name: str) -> str | None:
    """Describe the change of an attribute that has an entry for each node or leaf. Return None for any other."""
    before, after = np.asarray(old.attrs.get(name)), np.asarray(new.attrs.get(name))
    if before.ndim != 1 or before.shape != after.shape:
        return None
    places = _places(new, name.partition("_")[0])
    changed = np.flatnonzero((before != after) & ((before == before) | (after == after)))  # NaN equals NaN
    if not changed.size or not set(changed.tolist()) <= places.keys():
        return None
    tree, node = places[int(changed[0])]
    values = [x[changed[0]] for x in (after, before)]
    now, was = (f"{value:.7g}" if before.dtype.kind == "f" else str(value) for value in values)
    trees = len({places[index][0] for index in changed.tolist()})
    more = f", and {changed.size - 1:,} more differ, in {counted(trees, 'tree')} in all" if changed.size > 1 else ""
    return f"is {now} at {node} of tree {tree}, was {was}{more}"


def _places(node: Node, prefix: str) -> dict[int, tuple[int, str]]:
    """Return the tree and the node for each position in the attributes that start with a prefix."""
    if trees := node.attribute(f"{prefix}_treeids"):
        pairs = zip(trees, node.attribute(f"{prefix}_nodeids", []), strict=False)
        return {position: (tree, f"node {number}") for position, (tree, number) in enumerate(pairs)}
    # TreeEnsemble lists only the roots, so its trees are walked.
    links = [[node.attribute(f"nodes_{side}{key}", []) for key in ("nodeids", "leafs")] for side in ("true", "false")]
    places: dict[str, dict[int, tuple[int, str]]] = {"nodes": {}, "leaf": {}}
    for tree, root in enumerate(node.attribute("tree_roots", [])):
        pending = [root]
        for index in pending:
            if index not in places["nodes"] and all(0 <= index < len(part) for link in links for part in link):
                places["nodes"][index] = tree, f"node {index}"
                places["leaf"] |= {ids[index]: (tree, f"leaf {ids[index]}") for ids, leaves in links if leaves[index]}
                pending += (ids[index] for ids, leaves in links if not leaves[index])
    return places.get(prefix, {})
