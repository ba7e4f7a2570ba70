"""Converting a graph to another opset. It goes one version at a time, so each adapter has a single change to handle."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnx.defs import OpSchema

from onnxchain.errors import StepError
from onnxchain.loaders.graph.analysis import Analysis, NotComputedError
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, edits, find_schema, remove_dead_nodes, remove_unused_initializers
from onnxchain.loaders.graph.passes.opsets.adapter import REFUSALS, Adapter, Conversion, RefusalError, refuse_if
from onnxchain.loaders.graph.passes.opsets.downgrades import DOWNGRADES
from onnxchain.loaders.graph.passes.opsets.expansions import expand
from onnxchain.loaders.graph.passes.opsets.quantizer_downgrades import QUANTIZER_DOWNGRADES
from onnxchain.loaders.graph.passes.opsets.resize_downgrades import RESIZE_DOWNGRADES
from onnxchain.loaders.graph.passes.opsets.signatures import fit_attributes, fit_types, loses_types, new_feature
from onnxchain.loaders.graph.passes.opsets.unchanged import UNCHANGED
from onnxchain.loaders.graph.passes.opsets.upgrades import UPGRADES

_UPGRADES = REFUSALS | UPGRADES
_DOWNGRADES = REFUSALS | DOWNGRADES | RESIZE_DOWNGRADES | QUANTIZER_DOWNGRADES


def convert_graph(graph: Graph, target: int) -> None:
    """Convert the nodes of a graph without local functions, or raise a `StepError` that names a node and the reason."""
    _Converter(graph, target).run()


def changes_form(op_type: str, old: int, new: int) -> bool:
    """Whether a standard op may have to be rewritten on the way between two opsets."""
    table = _UPGRADES if new > old else _DOWNGRADES
    versions = range(min(old, new) + 1, max(old, new) + 1)
    schemas = [find_schema(op_type, version) for version in (old, new)]
    lost = None in schemas or set(schemas[0].attributes) - set(schemas[1].attributes)  # type: ignore[union-attr]
    return bool(lost) or any((op_type, version) in table for version in versions)


def is_reviewed(op_type: str, version: int) -> bool:
    """Return whether it is known what has changed in a version of an op."""
    return any((op_type, version) in table for table in (UNCHANGED, _UPGRADES, _DOWNGRADES))


class _Converter:
    def __init__(self, graph: Graph, target: int) -> None:
        self._graph, self._index, self._target = graph, graph.index, target
        self._start = self._opset = graph.opsets.get("", target)
        self._analysis: Analysis | None = None
        self._original = {node: str(node) for node in graph.nodes()}
        self._origins = dict(self._original)
        """The description of the node that each node was made from."""
        self._used = [t for node in self._original for t in node.inputs if t]

    def run(self) -> None:
        # ONNX Runtime's optimizer writes this op at any opset.
        if self._start < 17 and self._target < 17:
            self._expand([node for node in self._nodes() if node.op == "LayerNormalization"])
        while self._opset != self._target:
            self._step(self._opset + (1 if self._target > self._opset else -1))
        self._fold_new_constants()
        new = [node for node in self._graph.nodes() if node not in self._original]
        released = remove_dead_nodes([*new, *(t.producer for t in self._used if t.producer and not t.is_used)])
        remove_unused_initializers([*released, *self._used])

    def _nodes(self) -> list[Node]:
        return [node for node in self._graph.nodes() if not node.domain]

    def _step(self, opset: int) -> None:
        is_up, version = opset > self._opset, max(opset, self._opset)
        while not is_up and (missing := [node for node in self._changed(opset) if self._needs_expanding(node, opset)]):
            if not self._expand(missing):
                break
        table = _UPGRADES if is_up else _DOWNGRADES
        work = [(node, node.schema, table.get((node.op, version))) for node in self._changed(opset)]
        if any(adapter or loses_types(old, find_schema(node.op, opset) or old) for node, old, adapter in work if old):
            self._analyse()
        self._set_opset(opset)
        count = len(self._index.names)
        for node, old, adapter in work:
            if old is not None and node.is_present:
                self._convert(node, old, adapter)
        if len(self._index.names) != count:
            self._analysis = None

    def _changed(self, opset: int) -> list[Node]:
        """Return the nodes whose op has a new version between the present opset and a neighbouring one."""
        version = max(opset, self._opset)
        schemas = ((node, find_schema(node.op, version)) for node in self._nodes())
        return [node for node, schema in schemas if schema and schema.since_version == version]

    def _needs_expanding(self, node: Node, opset: int) -> bool:
        own, older = node.schema, find_schema(node.op, opset)
        if own is None or (own.deprecated and older) or (node.op, self._opset) in _DOWNGRADES:
            return False
        if older is None or older.deprecated:
            return True
        has_definition = own.has_function or own.has_context_dependent_function  # type: ignore[attr-defined]
        return bool(has_definition and new_feature(Conversion(node, self._analyse(), []), own, older))

    def _expand(self, nodes: list[Node]) -> bool:
        """Spell out some nodes. Return whether that has added any."""
        count = len(self._index.names)
        for node in (node for node in nodes if node.is_present):
            with self._converting(node, self._analyse()) as conversion:
                expand(conversion, node.schema)
        if has_added := len(self._index.names) != count:
            self._analysis = None
        return has_added

    def _convert(self, node: Node, old: OpSchema, adapter: Adapter | None) -> None:
        with self._converting(node, self._analysis) as conversion:
            outputs = list(node.outputs)
            if adapter is not None:
                adapter(conversion)
            elif new := node.schema:
                version = max(old.since_version, new.since_version)
                refuse_if(not is_reviewed(node.op, version), f"has an unknown change in opset {version}")
            if node.is_present and (new := node.schema) is not None:
                fit_attributes(conversion, old, new)
                if loses_types(old, new):
                    fit_types(conversion, new, outputs if node.outputs == outputs else node.outputs)

    @contextmanager
    def _converting(self, node: Node, analysis: Analysis | None) -> Iterator[Conversion]:
        conversion = Conversion(node, analysis, self._graph.notes)  # type: ignore[arg-type]
        origin = self._origins[node]
        try:
            yield conversion
        except (RefusalError, NotComputedError, ValueError, IndexError) as error:
            part = "" if node in self._original else f"is spelt out with a {node.op_type}, which "
            reason = str(error) if isinstance(error, RefusalError) else f"is not valid: {error}"
            problem = f"{origin} {part}{reason}"
            raise StepError(f"cannot go from opset {self._start} to {self._target}: {problem}.") from error
        for added in conversion.added:
            inner = (each for body in added.subgraphs for scope in body.walk() for each in scope.nodes)
            self._origins |= dict.fromkeys([added, *inner], origin)
        self._origins |= {t.producer: origin for t in node.outputs if t.producer and t.producer not in self._origins}
        self._used += (tensor for added in conversion.added for tensor in added.inputs if tensor)
        self._used += filter(None, node.inputs)

    def _analyse(self) -> Analysis:
        if self._analysis is None:
            self._analysis = Analysis(self._index)
        return self._analysis

    def _set_opset(self, opset: int) -> None:
        self._opset = opset
        self._index.edited = True
        for entry in self._index.model.opset_import:
            entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version

    def _fold_new_constants(self) -> None:
        """Store the small constants that new nodes compute, since a backend may need them to be stored."""
        new = [node for node in self._graph.nodes() if node not in self._original and not node.subgraphs]
        if not new:
            return
        analysis = Analysis(self._index)
        for node in new:
            results = [tensor for tensor in node.outputs if tensor]
            if all(analysis[t].constant and analysis[t].value is not None and not t.is_output for t in results):
                values = [analysis.message(tensor) for tensor in results]
                edits.remove_node(node)
                for tensor, value in zip(results, values, strict=True):
                    edits.set_initializer(tensor, value)
                self._used += results
