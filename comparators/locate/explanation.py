"""Turn the result of the culprit search into the `Culprit` that users see."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxchain.comparators.culprit import Culprit, CulpritInput, LayerCost
from onnxchain.comparators.diff.changes import Differ, attribute_text, node_name, stored
from onnxchain.comparators.diff.constants import StoredTensor, constant_change
from onnxchain.comparators.diff.quantizers import is_qdq
from onnxchain.comparators.locate.layer_errors import is_float, layer_error
from onnxchain.comparators.locate.ranking import Ranking, is_layer, layer_of
from onnxchain.comparators.locate.search import CulpritSearch, Divergence
from onnxchain.comparators.locate.unfolding import original_name, place_of
from onnxchain.comparators.rounding.fp16_simulation import Simulation, is_simulating
from onnxchain.errors import listed
from onnxchain.loaders.graph.ir import Node, Tensor

_MAX_FUSED = 40


def make_culprit(search: CulpritSearch, divergence: Divergence) -> Culprit:
    """Build the `Culprit` for a divergence, with its reason, inputs and per-tensor errors."""
    node = _blamed(search, divergence)
    tensor = divergence.tensor if divergence.tensor.producer is node else next(filter(None, node.outputs))
    entries, sources = search.candidate.cutter.entries(divergence.nodes), node.inputs
    if isinstance(search.case.candidate, Simulation) and sum(each.op != "Cast" for each in divergence.nodes) == 1:
        sources = [t.producer.inputs[0] if t.producer and t.producer in divergence.nodes else t for t in sources]
        tensor, divergence = divergence.tensor, replace(divergence, nodes=[node])  # the Casts only do its rounding
    diverging = search.diverging_tensors() if divergence.kind != "fusion" else []
    return Culprit(
        node=place_of(node).node,
        op_type=node.op_type,
        tensor=original_name(tensor),
        path=tuple(place_of(node).path),
        margin=divergence.margin,
        kind=divergence.kind,
        reason=_reason(search, divergence, diverging),
        feed=search.case.number,
        reference_tensor=original_name(search.pairs[tensor]) if tensor in search.pairs else None,
        own_error=divergence.own_error,
        inherited_error=max((search.errors.get(entry, 0.0) for entry in entries), default=0.0),
        output_error=divergence.output_error,
        inputs=tuple(_input(search, source) for source in sources if source),
        attributes={attribute.name: attribute_text(node, attribute) for attribute in node.proto.attribute},
        differences=tuple(_differences(search, divergence, node)),
        among=tuple(t.name for t in search.candidate.cutter.results(divergence.nodes) if len(divergence.nodes) > 1),
        first_non_finite=next((t.name for t in diverging if _turns_non_finite(search, t)), None),
        first_integer=next((t.name for t in diverging if _is_wrong_integer(search, t)), None),
        harmless=tuple(t.name for t in divergence.harmless),
        layers=tuple(layer_error(t, search.errors[t], search.own[t]) for t in search.pairs if t.producer),
    )


def layer_costs(search: CulpritSearch, ranking: Ranking) -> tuple[LayerCost, ...]:
    """Describe the ranked layers by names that the reference has, since that is the model which `keep_nodes` is for."""
    layers = search.layers()
    cutter = search.reference.cutter
    named = {node.name: node for node in cutter.nodes if node.name}
    paired = set(search.pairs.values())
    costs = []
    for layer, cost in ranking.costs.items():
        own = [old for new, old in layers[layer].items() if new.producer and not is_qdq(new.producer)]
        old = own[-1] if own else search.alignment.pairs.get(layer.outputs[0], next(iter(layers[layer].values())))
        nodes = cutter.behind([old], paired)
        node = named.get(layer.name) or (layer_of(cutter, old, nodes) if nodes else layer)
        value = ranking.values.get(layer, math.inf)
        name = place_of(node).node or node_name(node)
        share = cost / (ranking.total or 1)
        costs.append(LayerCost(node=name, op_type=node.op_type, metric=ranking.metric, value=value, share=share))
    return tuple(costs)


def _blamed(search: CulpritSearch, divergence: Divergence) -> Node:
    """Choose the node to report from a group whose inner tensors have no counterparts.

    This is the first node that computes on paired float data, since the two sides last agreed at its inputs. For a
    fusion, or if there is no such node, it is the producer of the diverging tensor.
    """
    last = divergence.tensor.producer
    assert last is not None
    if divergence.kind == "fusion" or divergence.backend_fault:
        return divergence.backend_fault or last
    if divergence.share is not None and any(map(is_layer, divergence.nodes)):
        return layer_of(search.candidate.cutter, divergence.tensor, divergence.nodes)
    trace = search.candidate
    for node in divergence.nodes:
        sources = (t.producer.inputs[0] if t.producer and is_simulating(t) else t for t in node.dependencies())
        reads_data = any(tensor in search.pairs and is_float(trace, tensor) for tensor in sources)
        if reads_data and node.op not in ("Cast", "Identity") and any(is_float(trace, t) for t in node.outputs if t):
            return node
    return last


def _differences(search: CulpritSearch, divergence: Divergence, node: Node) -> Iterator[str]:
    """Yield a sentence for each way in which the blamed node differs from the reference."""
    counterpart = search.alignment.counterpart(node)
    if divergence.share is not None:
        yield from _quantized_differences(search, node, counterpart)
        return
    if counterpart is not None and (counterpart.op == node.op or len(divergence.nodes) == 1):
        changes = list(Differ(search.alignment).nodes(counterpart, node))
        if counterpart.op == node.op or sum(change.kind == "node" for change in changes) == 1:
            yield from (change.detail for change in changes)
            return
    if divergence.kind == "fusion" or divergence.tensor not in search.pairs:
        return
    # One side has fused or split the nodes, so only their weights can be compared.
    stops = {search.pairs[t] for t in search.candidate.cutter.entries(divergence.nodes) if t in search.pairs}
    reference_nodes = search.reference.cutter.behind([search.pairs[divergence.tensor]], stops)
    if len(reference_nodes) > _MAX_FUSED:
        return
    ops = " → ".join(other.op_type for other in reference_nodes)
    yield f"the reference computes {divergence.tensor.name!r} with {ops}"
    for name, weight in _weights(divergence.nodes).items():
        same_type = {other: old for other, old in _weights(reference_nodes).items() if old.type == weight.type}
        weight_changes = {other: constant_change(old, weight) for other, old in same_type.items()}
        if weight_changes and all(weight_changes.values()):
            description = weight_changes.get(name) or (len(weight_changes) == 1 and next(iter(weight_changes.values())))
            yield f"the weight {name!r} {description or 'equals none of ' + listed(weight_changes)}"


def _quantized_differences(search: CulpritSearch, node: Node, counterpart: Node | None) -> Iterator[str]:
    """Yield how a quantized node differs from the reference in more than rounding."""
    if is_qdq(node):
        rounded, exact = search.candidate[node.outputs[0]], search.reference[search.pairs[node.outputs[0]]]
        yield (
            f"it gives {len(np.unique(rounded))} different values from {rounded.min():.3g} to {rounded.max():.3g}, "
            f"where the reference's lie between {exact.min():.3g} and {exact.max():.3g}"
        )
    elif counterpart is not None and counterpart.op != node.op and not is_layer(node):
        yield f"{node} was {counterpart.op}"
    elif counterpart is not None and counterpart.op == node.op:
        yield from (c.detail for c in Differ(search.alignment).nodes(counterpart, node) if c.kind == "attribute")
        for old, new in zip(counterpart.inputs, node.inputs, strict=False):
            if stored(old) is not None and new in search.candidate and is_float(search.candidate, new):
                sizes = np.linalg.norm(search.candidate[new]), np.linalg.norm(search.reference[old])
                if sizes[1] and not search.scales and not 0.8 < (ratio := sizes[0] / sizes[1]) < 1.25:
                    yield f"the weight {old.name!r} dequantizes to {ratio:.2g} times the reference's values"


def _weights(nodes: Sequence[Node]) -> dict[str, StoredTensor]:
    return {tensor.name: weight for node in nodes for tensor in node.inputs if (weight := stored(tensor))}


def _reason(search: CulpritSearch, divergence: Divergence, diverging: list[Tensor]) -> str:
    if divergence.backend_fault:
        return "the two backends give different results for this node, from the same input values"
    """Explain to the user why the node is blamed."""
    if divergence.kind == "fusion":
        ops = " → ".join(node.op_type for node in divergence.nodes)
        side = "reference" if divergence.in_reference else "candidate"
        return (
            f"the {side}'s backend gives a different result for {ops} when the intermediate tensors are marked as "
            "outputs, so a fusion or another optimization is at fault"
        )
    if divergence.kind == "decision":
        error = max(search.errors.get(tensor, 0.0) for tensor in divergence.nodes[0].inputs)
        return (
            f"this node decides otherwise on a near tie, with a margin of {divergence.margin:.2g}. Its inputs are "
            f"within the tolerance, at an error of {error:.1e}, so no node computes a wrong result"
        )
    if divergence.kind == "node" and divergence.share is not None:
        usual = statistics.median_low(search.own[t] for tensors in search.layers().values() for t in tensors)
        cause = "far more than rounding gives" if divergence.own_error > 5 * usual else "which rounding may explain"
        return (
            f"this layer causes {divergence.share:.0%} of the error. Its own error is {divergence.own_error:.1e}, "
            f"{cause}: that of the median layer is {usual:.1e}"
        )
    if divergence.kind == "drift" and divergence.share is not None:
        return (
            f"no single layer is at fault: the rounding of all adds up. This one causes the most, "
            f"{divergence.share:.0%}, and `locate --rank` lists the next"
        )
    if divergence.kind == "drift":
        first = next((tensor.name for tensor in diverging if search.errors[tensor] > search.case.limit), None)
        where = f", and first exceed the tolerance at {first!r}" if first else ""
        return f"no single node is at fault: small errors accumulate{where}. This node contributes the most"
    if len(divergence.nodes) > 1:
        return (
            f"this node is in a group of {len(divergence.nodes)} whose output is wrong even when the group is given "
            "the reference's input values. The tensors inside the group have no counterparts in the reference"
        )
    form = search.candidate.form(divergence.tensor)
    expected_form = search.reference.form(search.pairs[divergence.tensor])
    if form and expected_form and form[1] != expected_form[1]:
        return f"this node's output has the shape {list(form[1])}, but the reference's has {list(expected_form[1])}"
    if _turns_non_finite(search, divergence.tensor):
        expected = search.reference[search.pairs[divergence.tensor]].astype(float)
        peak = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        return f"this node produces NaN or infinity, where the reference has values of up to {peak:.3g}"
    return "this node's output is wrong even when it is given the reference's input values"


def _input(search: CulpritSearch, tensor: Tensor) -> CulpritInput:
    constant = stored(tensor) if search.candidate.cutter.is_constant(tensor) else None
    if constant is not None:
        return CulpritInput(tensor=tensor.name, type=constant.type, is_constant=True, error=None)
    form = search.candidate.form(tensor)
    kind = f"{form[0].name}{list(form[1])}" if form else "no tensor"
    return CulpritInput(tensor=tensor.name, type=kind, is_constant=False, error=search.errors.get(tensor))


def _turns_non_finite(search: CulpritSearch, tensor: Tensor) -> bool:
    """Return whether a tensor has more NaN or infinite values than its counterpart in the reference."""
    if search.errors[tensor] < math.inf or not is_float(search.candidate, tensor):
        return False
    values = search.candidate[tensor], search.reference[search.pairs[tensor]]
    in_candidate, in_reference = (np.count_nonzero(~np.isfinite(value)) for value in values)
    return bool(in_candidate > in_reference)


def _is_wrong_integer(search: CulpritSearch, tensor: Tensor) -> bool:
    form = search.candidate.form(tensor)
    return form is not None and form[0].kind in "iub" and search.errors[tensor] > 0
