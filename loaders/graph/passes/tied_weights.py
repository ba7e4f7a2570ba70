"""Finding an embedding that is stored a second time, transposed, for the head of a language model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.ir import Index, Tensor, edits, stored_value
from onnxchain.loaders.graph.weights import Span, WeightStore

_BLOCK_BYTES = 1 << 20


def transposed_copies(index: Index) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each table that a Gather reads, with another initializer that holds its transpose."""
    values = {tensor: stored_value(tensor) for tensor in index.main.stored}
    matrices = {tensor: m for tensor, m in values.items() if m and len(m.dims) == 2 and index.weights.find(m)}
    for table, stored in matrices.items():
        if dtypes.is_plain(stored.data_type) and _is_looked_up(table):
            for other, copy in matrices.items():
                is_alike = (copy.data_type, copy.dims[::-1]) == (stored.data_type, stored.dims[:])
                if is_alike and not _is_looked_up(other) and _is_transpose(index.weights, stored, copy):
                    yield table, other


def share_transposed_weights(index: Index) -> int:
    """Replace such copies by a Transpose, which backends compute once as they load the model. Return how many."""
    pairs = {copy: table for table, copy in transposed_copies(index) if not copy.is_input}
    for copy, table in pairs.items():
        edits.remove_initializer(copy)
        edits.add_node(index.main, "Transpose", [table], [copy], {"perm": [1, 0]})
    return len(pairs)


def _is_looked_up(tensor: Tensor) -> bool:
    return any(reader.op == "Gather" and reader.inputs[0] is tensor for reader in tensor.readers)


def _is_transpose(weights: WeightStore, a: TensorProto, b: TensorProto) -> bool:
    """Compare a checksum that weights each element by its row and its column, so each matrix is read once, in order."""
    size = dtypes.to_numpy(a.data_type).itemsize
    spans = [weight.span for matrix in (a, b) if (weight := weights.find(matrix))]
    ends = [[bytes(s.slice(start, size).read()) for start in (0, s.length - size)] for s in spans]
    if ends[0] != ends[1] or size > 8:
        return False
    rows, columns = (
        np.random.default_rng(i).integers(2**63, size=n, dtype=np.uint64) * 2 + 1 for i, n in enumerate(a.dims)
    )
    return _checksum(spans[0], size, rows, columns) == _checksum(spans[1], size, columns, rows)


def _checksum(span: Span, size: int, rows: dtypes.Array, columns: dtypes.Array) -> int:
    total = 0
    row_bytes = size * len(columns)
    step = max(_BLOCK_BYTES // row_bytes, 1)
    for start in range(0, len(rows), step):
        own = rows[start : start + step]
        data = span.slice(start * row_bytes, len(own) * row_bytes).read()
        total += int(own @ (np.frombuffer(data, f"u{size}").reshape(len(own), -1).astype(np.uint64) @ columns))
    return total % 2**64
