"""Deciding what each output means.

The evidence, strongest first, is the user's word, the model's config and metadata, its graph, and a trial run. A name
counts only where one of these confirms it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxchain.errors import InputError
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits, stored_or_default_value
from onnxchain.loaders.pretrained.sidecars import model_settings
from onnxchain.runners.roles.role import CLASS_SCORES, GIVEN, Role

_SCORES_NAME = re.compile(r"logit|prob|softmax", re.IGNORECASE)
_FEATURES_NAME = re.compile(r"embed|hidden|feat|pool|latent", re.IGNORECASE)
_OTHER_NAME = re.compile(r"box|state|attention|present|^attn", re.IGNORECASE)
_KEEPS_AXES = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Resize", "GlobalAveragePool", "Flatten"}
_ONLY_SCALES = ("Add", "Sub", "Mul", "Div")
_MIN_EMBEDDING = 16
"""The direction of a shorter vector says too little."""
_MIN_ANCHORS = 32
_INVERTED_SHARE = 0.25
_SUM_ERROR = 0.02
"""How far from 1 the sum of rounded probabilities may be."""
_BACKGROUND_SCORE = 0.1
"""Where the class scores of a typical anchor add up to more, they are meant to be multiplied by an objectness."""


def axes_for_classes(graph: Graph, name: str, values: Sequence[Any]) -> tuple[int, ...]:
    """Return the axes that may hold the classes, for an output that the user wants judged as class scores."""
    return _Evidence(graph, name, values, {}).completed(Role("classes", GIVEN)).axes


def output_roles(graph: Graph, trials: Mapping[str, Sequence[Any]], given: Mapping[str, Role]) -> dict[str, Role]:
    """Return the role of each output in `trials` that has a known one. It comes with its values in any runs so far."""
    settings, roles = model_settings(graph), {}
    has_boxes = any("box" in name.lower() for name in trials)
    for name, values in trials.items():
        evidence = _Evidence(graph, name, values, settings)
        if role := evidence.completed(given[name]) if name in given else evidence.role(has_boxes):
            roles[name] = role
    return roles


class _Evidence:
    """All that is known about one output."""

    def __init__(self, graph: Graph, name: str, values: Sequence[Any], settings: Mapping[str, tuple[Any, str]]) -> None:
        self._name, self._settings = name, settings
        self._is_table = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in values)
        arrays = (value for value in values if isinstance(value, np.ndarray) and dtypes.is_float(value.dtype))
        self._values = [value for value in arrays if value.size]
        tensor = graph.index.main.tensors.get(name)
        info = tensor and graph.index.main.declared(tensor)
        self._declared = (info and protos.declared_shape(info)) or ()
        element = info.type.tensor_type.elem_type if info else 0
        self._is_float = (
            bool(self._values) if values else dtypes.is_known(element) and dtypes.is_float(dtypes.to_numpy(element))
        )
        self._shape = self._values[0].shape if self._values else self._declared
        self._node, self._keeps_axes, self._is_scaled = _last_node(tensor)
        self._opset = graph.opsets.get("", 0)

    def role(self, has_boxes: bool) -> Role | None:
        if self._is_table:
            return Role("probabilities", "it maps each class to a number", axes=(-1,))
        if not (self._is_float and self._shape):
            return None
        role = self._head() or self._from_config() or self._from_last_op() or self._normalized()
        return role or self._from_name() or (None if has_boxes else self._from_last_layer())

    def completed(self, role: Role) -> Role:
        """Fill in what the user has left open."""
        if role.kind in CLASS_SCORES:
            if any(not -len(self._shape) <= axis < len(self._shape) for axis in role.axes if self._shape):
                raise InputError(f"the role of {self._name!r} is {role}, but its shape is {list(self._shape)}.")
            return replace(role, axes=role.axes or (self._class_axes() if self._shape else ()))
        if role.kind == "head":
            if len(self._shape) != 3:
                raise InputError(
                    f"a head has 3 axes, such as [1, 84, 8400], and {self._name!r} is {list(self._shape)}."
                )
            return replace(role, form=role.form or self._head_layout(), axes=(self._channel_axis(),))
        return replace(role, form=role.form or self._box_format()) if role.kind == "boxes" else role

    def _from_config(self) -> Role | None:
        labels, source = self._settings.get("id2label", (None, ""))
        vocabulary, other = self._settings.get("vocab_size", (None, ""))
        if not _SCORES_NAME.search(self._name) or (self._node and self._node.op in ("Softmax", "Sigmoid")):
            return None
        if isinstance(labels, dict) and len(labels) > 1 and (axes := self._axes_of_size(len(labels))):
            problem = self._settings.get("problem_type", ("",))[0]
            if problem in ("multi_label_classification", "regression"):
                return Role("values" if problem == "regression" else "independent_scores", f"{source} says {problem}")
            return Role("classes", f"{source} has {len(labels):,} labels", axes=axes)
        axes = self._axes_of_size(vocabulary) if isinstance(vocabulary, int) else ()
        return Role("classes", f"{other} has {vocabulary:,} tokens", axes=axes) if axes else None

    def _from_last_op(self) -> Role | None:
        if (node := self._node) is None:
            return None
        evidence = f"it comes from {node.op_type}"
        if _is_norm(node) and self._is_wide():
            return Role("embeddings", "it comes from a norm") if len(self._shape) <= 3 else None
        if node.op == "TopK":
            return Role("values", evidence)
        if self._is_scaled:
            return None
        if node.op in ("Softmax", "LogSoftmax") and self._keeps_axes:
            axis = node.attribute("axis", -1 if self._opset >= 13 else 1) % len(self._shape) - len(self._shape)
            if self._opset >= 13 or axis == -1:
                return Role("probabilities" if node.op == "Softmax" else "classes", evidence, axes=(axis,))
        if node.op == "LogSoftmax" or node.op_type.endswith("Classifier"):
            return self._normalized() or Role("classes", evidence, axes=self._class_axes())
        return Role("independent_scores", evidence) if node.op == "Sigmoid" else None

    def _normalized(self) -> Role | None:
        if not self._values or not all(value.flat[:4096].min() >= 0 for value in self._values):
            return None
        sums = ((axis, [v.sum(axis, dtype=float) for v in self._values]) for axis in self._possible_axes())
        axes = tuple(axis for axis, each in sums if all((np.abs(s - 1) < _SUM_ERROR).all() for s in each))
        return Role("probabilities", "it sums to 1", axes=axes) if axes else None

    def _from_name(self) -> Role | None:
        is_layer = self._node is not None and op_traits.layer_kind(self._node.op_type) in ("matrix", "conv")
        if "box" in self._name.lower() and self._shape[-1] == 4:
            return Role("boxes", "its name, and 4 numbers each", self._box_format())
        if _SCORES_NAME.search(self._name) and (axes := self._class_axes()):
            return Role("classes", "its name, and a last layer" if is_layer else "its name", None, axes, is_layer)
        if _FEATURES_NAME.search(self._name) and self._is_wide() and len(self._shape) <= 3:
            return Role("embeddings", "its name and width", is_certain=is_layer)
        return None

    def _from_last_layer(self) -> Role | None:
        is_layer = self._node is not None and op_traits.layer_kind(self._node.op_type) in ("matrix", "conv")
        if not is_layer or len(self._shape) != 2 or _OTHER_NAME.search(self._name) or not self._class_axes():
            return None
        return Role("classes", "it comes from a last layer", axes=(-1,), is_certain=False)

    def _head(self) -> Role | None:
        """Recognize the raw head of a detector: for each anchor, four numbers in pixels, and then scores."""
        if len(self._shape) != 3:
            return None
        task, source = self._settings.get("task", ("", ""))
        node, evidence = self._node, None
        if task in ("detect", "segment", "pose") and node is not None and node.op == "Concat":
            evidence = f"{source} says {task}"
        elif self._values and all(map(self._looks_like_a_head, self._values)):
            evidence = "it has 4 channels of pixels, and then scores"
        return self.completed(Role("head", evidence)) if evidence else None

    def _looks_like_a_head(self, value: Array) -> bool:
        rows = np.moveaxis(value[0], self._channel_axis(), 0)
        if len(rows) < 5 or rows.shape[1] < max(_MIN_ANCHORS, len(rows)):
            return False
        is_score = rows[4].min() >= 0 and np.median(rows[4]) < 0.5 and rows[4].max() <= 1
        return bool(is_score and rows[2:4].min() >= 0 and (np.median(rows[:4], 1) > 1).all())

    def _channel_axis(self) -> int:
        first, second = (size if isinstance(size, int) else math.inf for size in self._shape[1:])
        return -2 if first <= second else -1

    def _head_layout(self) -> str:
        for value in self._values[:1]:
            rows = np.moveaxis(value[0], self._channel_axis(), 0)[5:]
            if len(rows) and rows.min() >= 0 and rows.max() <= 1 and np.median(rows.sum(0)) > _BACKGROUND_SCORE:
                return "yolo_objectness"
        return "yolo"

    def _box_format(self) -> str | None:
        if not self._values or self._shape[-1] != 4:
            return None
        boxes = np.concatenate([value.reshape(-1, 4) for value in self._values])
        return box_format(boxes)

    def _class_axes(self) -> tuple[int, ...]:
        """Return the axis of the last layer's outputs or, if that is lost, each that could be it."""
        possible, node = self._possible_axes(), self._node
        kind = node and op_traits.layer_kind(node.op_type)
        if node is None or kind not in ("matrix", "conv"):
            return possible
        if self._keeps_axes:
            axis = -1 if kind == "matrix" else 1 - len(self._shape)
            return (axis,) if self._shape[axis] != 1 else ()
        weights = filter(None, (stored_or_default_value(_before_rounding(tensor)) for tensor in node.inputs[1:]))
        sizes = {size for weight in weights for size in weight.dims}
        return tuple(axis for axis in possible if self._shape[axis] in sizes) or possible

    def _possible_axes(self) -> tuple[int, ...]:
        """Return the last axis and that of an image's channels, as far as they have one size above 1."""
        axes = [axis for axis in dict.fromkeys([-1, 1 - len(self._shape) or -1]) if self._shape[axis] != 1]
        is_declared = len(self._declared) == len(self._shape)
        fixed = [axis for axis in axes if not is_declared or isinstance(self._declared[axis], int)] or axes
        return tuple(axis for axis in fixed if len({value.shape[axis] for value in self._values}) <= 1) or tuple(fixed)

    def _axes_of_size(self, size: int) -> tuple[int, ...]:
        return tuple(axis for axis in self._class_axes() if self._shape[axis] == size)

    def _is_wide(self) -> bool:
        return not isinstance(width := self._shape[-1], int) or width >= _MIN_EMBEDDING


def box_format(boxes: Array) -> str:
    """Corners are in order in all boxes that count. A centre and a size often are not."""
    return "centre" if boxes.size and (boxes[:, 2:] < boxes[:, :2]).any(1).mean() > _INVERTED_SHARE else "corners"


def _last_node(tensor: Tensor | None) -> tuple[Node | None, bool, bool]:
    """Return the node that computes a tensor, past any change of form, scale or bias.

    Also return whether its axes are still in place, and whether the values were scaled or shifted since.
    """
    node, keeps_axes, is_scaled = tensor.producer if tensor else None, True, False
    while node is not None and node.inputs:
        computed = [source for source in node.inputs if source and not _is_parameter(source)]
        if node.op in _ONLY_SCALES and len(computed) == 1:
            is_scaled = True
        elif (node.op in (*op_traits.RESHAPES, "Transpose") and node.op not in _KEEPS_AXES) or _picks_a_token(node):
            keeps_axes = False
        elif node.op not in _KEEPS_AXES:
            break
        node = computed[0].producer if computed else None
    return node, keeps_axes, is_scaled


def _picks_a_token(node: Node) -> bool:
    return node.op == "Gather" and node.attribute("axis") == 1 and _is_parameter(node.inputs[1])


def _before_rounding(tensor: Tensor) -> Tensor:
    while (node := tensor.producer) and node.op in ("Cast", "Identity", "Transpose", *op_traits.QUANTIZERS):
        tensor = node.inputs[0]
    return tensor


def _is_parameter(tensor: Tensor) -> bool:
    return stored_or_default_value(_before_rounding(tensor)) is not None


def _is_norm(node: Node) -> bool:
    """Return whether a node is a norm, or the last node of one that is spelt out."""
    if node.op_type.endswith(("LayerNormalization", "RMSNormalization", "LpNormalization")):
        return True
    divisor = node.inputs[1].producer if node.op in ("Div", "Mul") else None
    while divisor is not None and divisor.op in ("Add", "Clip", "Expand", "Max", "Reciprocal"):
        divisor = divisor.inputs[0].producer
    return divisor is not None and divisor.op in ("Sqrt", "ReduceL2")
