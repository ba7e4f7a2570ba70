"""Tree ensembles: the leaves that some rows reach, and rows that reach both sides of every split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER", "LEAF")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_MARGIN = 4e-3
"""How far from a threshold a value lies, relative to the threshold. Rounding to float16 cannot cross that."""
_CHUNK = 1 << 18


def is_tree_ensemble(node: Node) -> bool:
    return node.domain == "ai.onnx.ml" and node.op_type.startswith("TreeEnsemble")


class Forest:
    """The trees of one ensemble node, as arrays with an entry for each split and each leaf."""

    def __init__(self, node: Node) -> None:
        """Raise `KeyError`, `IndexError` or `ValueError` if the node's attributes are malformed."""
        attrs = dict(node.attrs)
        self._members: list[complex] = []
        """For the splits that test membership: each split's index, with each of its values as the imaginary part."""
        (self._read_flat if "nodes_treeids" in attrs else self._read_separate_leaves)(attrs)
        self._feature = self._padded(attrs["nodes_featureids"])
        self._missing_is_true = self._padded(attrs.get("nodes_missing_value_tracks_true", [])).astype(bool)
        self._splits = np.flatnonzero(self._mode != _LEAF)
        self.tree_count = max(self._roots.size, 1)
        self.leaf_count = self._mode.size - self._splits.size
        self.features: list[int] = np.unique(self._feature[self._splits]).tolist()

    def _read_flat(self, attrs: Mapping[str, Any]) -> None:
        """Read a TreeEnsembleClassifier or TreeEnsembleRegressor, whose leaves are among its nodes."""
        trees = attrs["nodes_treeids"]
        index = {key: i for i, key in enumerate(zip(trees, attrs["nodes_nodeids"], strict=True))}
        self._mode = np.array([_MODES.index(mode.removeprefix("BRANCH_")) for mode in attrs["nodes_modes"]])
        self._threshold = np.asarray(attrs.get("nodes_values_as_tensor", attrs.get("nodes_values")), float)
        sides = attrs["nodes_falsenodeids"], attrs["nodes_truenodeids"]
        self._child = np.array([[index.get(key, 0) for key in zip(trees, ids, strict=True)] for ids in sides])
        self._roots = np.setdiff1d(np.arange(len(trees)), self._child[:, self._mode != _LEAF])

    def _read_separate_leaves(self, attrs: Mapping[str, Any]) -> None:
        """Read a TreeEnsemble, which lists its leaves apart. Here they follow the splits."""
        modes, leaves = np.ravel(attrs["nodes_modes"]), len(attrs["leaf_targetids"])
        self._mode = np.concatenate([modes, np.full(leaves, _LEAF)])
        self._threshold = np.pad(np.ravel(attrs["nodes_splits"]).astype(float), (0, leaves))
        sides = (
            np.add(attrs[f"nodes_{side}nodeids"], np.multiply(attrs[f"nodes_{side}leafs"], modes.size))
            for side in ("false", "true")
        )
        self._child = np.array([self._padded(side) for side in sides])
        self._roots = np.array(attrs["tree_roots"])
        values = iter(np.ravel(attrs.get("membership_values", [])).tolist())
        for split in np.flatnonzero(modes == _MEMBER):
            while not np.isnan(value := next(values, np.nan)):
                self._members.append(complex(split, value))
                self._threshold[split] = value

    def _padded(self, values: Any) -> Array:
        return np.pad(np.asarray(values, np.int64), (0, self._mode.size - len(values)))

    def leaves_reached(self, rows: Array) -> Array:
        """Return the indices of the leaves in which any of the rows ends."""
        rows, reached = np.atleast_2d(rows), np.zeros(self._mode.size, bool)
        step = max(_CHUNK // self.tree_count, 1)
        for start in range(0, len(rows), step):
            numbers = np.arange(start, min(start + step, len(rows)))
            row, at = np.repeat(numbers, self._roots.size), np.tile(self._roots, numbers.size)
            for _ in range(self._mode.size):  # a bound, in case the nodes form a cycle
                goes_on = self._mode[at] != _LEAF
                reached[at[~goes_on]] = True
                if not goes_on.any():
                    break
                row, at = row[goes_on], at[goes_on]
                at = self._child[self._is_true(at, rows[row, self._feature[at]]).astype(int), at]
        return np.flatnonzero(reached)

    def _is_true(self, at: Array, x: Array) -> Array:
        t = self._threshold[at]
        is_member = np.isin(at + 1j * np.nan_to_num(x), self._members) if self._members else x == t
        results = np.choose(self._mode[at], [x <= t, x < t, x >= t, x > t, x == t, x != t, is_member])
        return np.where(np.isnan(x), self._missing_is_true[at], results)

    def probing_rows(self, rng: np.random.Generator, most: int, min_margin: Mapping[int, float]) -> Array:
        """Return a row for each side of each split: it reaches the split, and lies just on that side of the threshold.

        The columns are the `features`. If `most` rows are too few, those that lead to a leaf go first. `min_margin`
        has the least distance from a threshold for the features that take only whole numbers.
        """
        edges = [(int(split), side) for split in self._splits for side in (0, 1)]
        parents = {int(self._child[side, split]): (split, side) for split, side in edges}
        edges = [edges[i] for i in rng.permutation(len(edges))]
        edges = sorted(edges, key=lambda edge: self._mode[self._child[edge[1], edge[0]]] != _LEAF)[:most]
        columns = {feature: column for column, feature in enumerate(self.features)}
        rows, margins = np.empty((len(edges), len(columns))), np.empty(self._mode.size)
        for feature, column in columns.items():
            own = self._splits[self._feature[self._splits] == feature]
            thresholds = np.nan_to_num(self._threshold[own], posinf=0, neginf=0)
            least = min_margin.get(feature) or _MARGIN / 10 * (np.abs(thresholds).mean() or 100)
            margins[own] = least if feature in min_margin else np.maximum(_MARGIN * np.abs(thresholds), least)
            picks = rng.integers(own.size, size=len(edges))
            rows[:, column] = thresholds[picks] + margins[own][picks] * rng.choice([-1, 1], len(edges))
        for row, edge in zip(rows, edges, strict=True):
            path = [edge]
            while path[-1][0] in parents and len(path) <= self._splits.size:
                path.append(parents[path[-1][0]])
            for feature, value in self._values_along(path, margins).items():
                row[columns[feature]] = value if np.isfinite(value) else row[columns[feature]]
        return rows

    def _values_along(self, path: list[tuple[int, int]], margins: Array) -> dict[int, float]:
        """Return feature values that follow a path of (split, side) edges, which is given from its end."""
        bounds: dict[int, list[float]] = {}
        wanted: dict[int, tuple[float, float]] = {}
        for split, side in path:
            mode, threshold, feature = self._mode[split], float(self._threshold[split]), int(self._feature[split])
            limits = bounds.setdefault(feature, [-np.inf, np.inf])
            if mode >= _EQ:
                if side == (mode != _NEQ):
                    wanted[feature] = threshold, 0
                wanted.setdefault(feature, (threshold, max(margins[split], 1)))
                continue
            is_below = side == (mode in (_LEQ, _LT))
            limits[is_below] = min(limits[1], threshold) if is_below else max(limits[0], threshold)
            # The threshold itself tells `<` from `<=`. It is used only where no precision rounds it.
            is_exact = abs(threshold) < 6e4 and np.float16(threshold) == np.float64(threshold)
            includes = side == (mode in (_LEQ, _GTE)) and is_exact
            wanted.setdefault(
                feature, (threshold, 0 if includes and split % 2 else margins[split] * (1 - 2 * is_below))
            )
        values = {}
        for feature, (threshold, margin) in wanted.items():
            (low, high), value = bounds[feature], threshold + margin
            if not (low < value < high or (not margin and low <= value <= high)):
                beside = low + abs(margin) if low > -np.inf else high - abs(margin)
                value = (low + high) / 2 if np.isfinite(low + high) else beside
            values[feature] = value
        return values
