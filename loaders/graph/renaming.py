"""Giving tensors the names that a user asks for."""

from __future__ import annotations

from collections.abc import Mapping

from onnxchain.loaders.graph import editing
from onnxchain.loaders.graph.errors import InputError, nearest
from onnxchain.loaders.graph.index import Index
from onnxchain.loaders.graph.ir import Tensor


def rename_all(index: Index, names: Mapping[str, str]) -> None:
    """Change old names to new ones in every scope, all at once. If one is refused, none changes."""
    scopes = list(index.main.walk())

    def defined(name: str) -> list[Tensor]:
        return [scope.tensors[name] for scope in scopes if name in scope.tensors and scope.tensors[name].is_defined]

    moving, taken = {old: defined(old) for old in names}, set[str]()
    for old, new in names.items():
        if not moving[old]:
            known = (name for scope in scopes for name, tensor in scope.tensors.items() if tensor.is_defined)
            raise InputError(f"unknown tensor {old!r}.{nearest(old, known)}")
        others = [] if new in names else [scope.tensors[new] for scope in scopes if new in scope.tensors]
        if not new or new in taken or any(tensor.is_defined or tensor.is_used for tensor in others):
            raise InputError(f"cannot rename {old!r} to {new!r}: that name is {'taken' if new else 'empty'}.")
        taken.add(new)
    index.names.update(taken)
    for tensor in (tensor for tensors in moving.values() for tensor in tensors):
        editing.rename(tensor, index.fresh_name("renaming"))
    for old, new in names.items():
        for tensor in moving[old]:
            editing.rename(tensor, new)
