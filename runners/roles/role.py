"""`Role`, and how a user states one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from onnxchain.errors import InputError, did_you_mean

KINDS: dict[str, tuple[str, ...] | None] = {
    "tokens": (),
    "mask": (),
    "inverted_mask": (),
    "positions": (),
    "cache": None,
    "state": None,
    "image": (),
    "classes": None,
    "probabilities": None,
    "independent_scores": (),
    "embeddings": (),
    "boxes": ("corners", "centre", "corner_and_size"),
    "head": ("yolo", "yolo_objectness"),
    "values": (),
}
"""Each kind of role, with the forms that may follow it after a colon. None stands for an axis, or for an output."""
MASKS = ("mask", "inverted_mask")
CLASS_SCORES = ("classes", "probabilities")
GIVEN = "given by you"


@dataclass(frozen=True)
class Role:
    """What an input or an output means."""

    kind: str
    """One of the kinds that [Roles](comparing.md#roles) lists, such as `classes`."""
    evidence: str
    form: str | None = None
    """The format of boxes, the layout of a head, or the output that a cache or a state is taken from."""
    axes: tuple[int, ...] = ()
    """For class scores, each axis that may hold the classes. For a head, the axis of its channels."""
    is_certain: bool = True
    """If False, the output may as well be plain values, and has to pass as such too."""

    def __str__(self) -> str:
        """Show the role as a user would give it."""
        details = [self.form] if self.form else [*map(str, self.axes)] or [""]
        readings = [f"{self.kind}:{detail}".rstrip(":") for detail in details]
        return " or ".join(readings if self.is_certain else [*readings, "values"])


RolesLike: TypeAlias = Mapping[str, str] | None
"""The role of some inputs or outputs by name, such as `{"logits": "classes:1"}`."""


def parse_roles(given: RolesLike) -> dict[str, Role]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"roles must be a mapping such as {{logits: classes}}, not {given!r}.")
    return {name: _parse(name, str(text)) for name, text in (given or {}).items()}


def _parse(name: str, text: str) -> Role:
    kind, _, detail = (part.strip() for part in text.partition(":"))
    if kind not in KINDS:
        raise InputError(f"unknown role {kind!r} for {name!r}.{did_you_mean(kind, KINDS)}")
    if kind in CLASS_SCORES:
        if not re.fullmatch(r"(-?\d+)?", detail):
            raise InputError(f"the role of {name!r} takes an axis, as in {kind}:1, not {detail!r}.")
        return Role(kind, GIVEN, axes=(int(detail),) if detail else ())
    if (forms := KINDS[kind]) is None and not detail:
        raise InputError(f"the role of {name!r} needs the output that is fed back, as in {kind}:OUTPUT.")
    if forms is not None and detail and detail not in forms:
        raise InputError(f"the role {kind} of {name!r} has no form {detail!r}.{did_you_mean(detail, forms)}")
    return Role(kind, GIVEN, detail or None)
