"""Finding out what a decoder's masks and rotary angles are, by computing them alone for some lengths."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ValueInfoProto, helper

from onnxchain.loaders.graph import dtypes, ort
from onnxchain.loaders.graph.analysis import Analysis, Dim, DimEvaluator, NotKnownError
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value
from onnxchain.loaders.graph.passes.fusion.attention_matching import NearMissError

_HIDDEN = -1e4
"""A term of the scores at or below this leaves a key no weight."""


@dataclass(frozen=True)
class _Run:
    past: int
    new: int
    padded: Sequence[int] = ()
    """The places at which the mask is 0."""
    batch: int = 1

    @property
    def mask(self) -> Array:
        return np.tile(~np.isin(np.arange(self.past + self.new), self.padded), (self.batch, 1))


class DecoderTrials:
    """Runs the few nodes between a decoder's mask and positions and some tensor. Raises `NearMissError`."""

    def __init__(
        self, analysis: Analysis, mask: Tensor, positions: Tensor | None, cache: Collection[Tensor], longest: int
    ) -> None:
        self._analysis, self._mask, self._positions, self._cache = analysis, mask, positions, cache
        self.longest = longest
        """The most tokens for which the results hold."""
        self.window, self.table = functools.cache(self._window), functools.cache(self._table)
        self._session = functools.cache(self._new_session)

    def _window(self, bias: Tensor) -> int | None:
        """Return how many keys a query sees under a causal mask, with its own. None means all."""
        count = int(np.sum(self._compute([bias], _Run(self.longest - 1, 1))[0][0, 0, -1] > _HIDDEN))
        near = [_Run(past, 4) for past in (count - 2, count + count // 2) if 0 <= past <= self.longest - 4]
        for run in (*self._runs(), *near, _Run(0, 6, (4, 5), 2), _Run(3, 2, (2,), 2)):
            (found,), keys = self._compute([bias], run), np.arange(run.past + run.new)
            distance = keys[run.past :, None] - keys
            seen = (distance >= 0) & (distance < count) & run.mask[0]
            is_right = found.shape[2:] == seen.shape and np.where(seen, found == 0, found <= _HIDDEN)
            if not np.ndim(is_right) or not np.all(np.asarray(is_right)[:, :, run.mask[0, run.past :]]):
                raise NearMissError("its mask is more than the causal one, a sliding window and the padding")
        return count if count < self.longest else None

    def _table(self, table: Tensor, rows: Tensor) -> Array:
        """Return the row of a table that each position gets."""

        def looked_up(run: _Run) -> Array:
            values, indices = self._compute([table, rows], run)
            return np.asarray(values[indices])

        whole = looked_up(_Run(0, self.longest))[0]
        for run in self._runs():
            found = looked_up(run)
            if found.shape[1] != run.new or not np.allclose(found, whole[run.past :][: run.new], 0, 1e-6):
                raise NearMissError("its rotary angles depend on more than the position")
        return np.asarray(whole)

    def _runs(self) -> list[_Run]:
        pasts = (3**power for power in range(20) if 3**power < self.longest - 2)
        return [_Run(0, 1), _Run(0, 7, batch=2), _Run(5, 1, batch=2), *(_Run(past, 2) for past in pasts)]

    def _compute(self, wanted: Sequence[Tensor], run: _Run) -> list[Array]:
        try:
            session, sources = self._session(tuple(wanted))
            size_of = DimEvaluator(self._analysis.symbols, self._sizes(run))
            feed = {}
            for tensor in sources:
                dtype = dtypes.to_numpy(self._analysis[tensor].dtype)
                if tensor is self._mask:
                    feed[tensor.name] = run.mask.astype(dtype)
                elif self._positions and tensor is self._positions:
                    feed[tensor.name] = np.tile(np.arange(run.past, run.past + run.new, dtype=dtype), (run.batch, 1))
                else:  # only its shape is read, so its memory is never touched
                    feed[tensor.name] = np.zeros([int(size_of(size)) for size in self._analysis.shape(tensor)], dtype)
            return list(ort.run(session, feed).values())
        except NearMissError:
            raise
        except NotKnownError:
            raise NearMissError("its mask or its angles depend on a size that is not known") from None
        except Exception as error:  # ONNX Runtime raises no narrower type
            raise NearMissError(
                f"its mask or its angles cannot be computed for {run.past + run.new:,} tokens"
            ) from error

    def _sizes(self, run: _Run) -> dict[Dim, int]:
        sizes: dict[Dim, int] = {}
        for tensor in self._analysis.index.main.inputs:
            length = run.past + run.new if tensor is self._mask else run.new
            own = {0: run.batch} | ({2: run.past} if tensor in self._cache else {1: length})
            sizes |= {size: own[axis] for axis, size in enumerate(self._analysis[tensor].shape or ()) if axis in own}
        return sizes

    def _new_session(self, wanted: tuple[Tensor, ...]) -> tuple[object, list[Tensor]]:
        """Return a session for some tensors, and its inputs. A tensor whose shape alone matters is an input."""
        index, nodes, needed, measured = self._analysis.index, list[Node](), set(wanted), set[Tensor]()
        for node in reversed(index.main.sorted_nodes()):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                (measured if node.op in ("Shape", "Size") else needed).update(filter(None, node.dependencies()))
        stored = {t: value for t in needed | measured if not t.producer and (value := stored_value(t)) is not None}
        made = {tensor for node in nodes for tensor in node.outputs}
        sources = sorted((needed | measured) - made - set(stored), key=lambda tensor: tensor.name)
        if others := [t.name for t in sources if t in needed and t not in (self._mask, self._positions)]:
            raise NearMissError(f"its mask or its angles depend on {others[0]!r}")
        inputs = [helper.make_tensor_value_info(t.name, self._analysis[t].dtype, None) for t in sources]
        outputs = [ValueInfoProto(name=tensor.name) for tensor in wanted]
        body = helper.make_graph([node.to_proto() for node in reversed(nodes)], "trial", inputs, outputs)
        for tensor, value in stored.items():
            body.initializer.append(value)
            body.initializer[-1].name = tensor.name
            index.weights.fill(body.initializer[-1])
        model = helper.make_model(body, opset_imports=index.model.opset_import, ir_version=index.model.ir_version)
        return ort.plain_session(model.SerializeToString()), sources
