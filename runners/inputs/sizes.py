"""Sizes for the dynamic dimensions of generated feeds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxchain.errors import InputError, did_you_mean
from onnxchain.runners.inputs.feeds import fits, is_fixed
from onnxchain.runners.inputs.spec import Inputs, dim_choices

Declared = Sequence[int | str | None]
Shapes = dict[str, tuple[int, ...]]
_Key = str | tuple[str, int]
_NAME_OF_A_SIZE = re.compile(r"[^\W\d].*")
_MAX_COMBINATIONS = 1000


@dataclass(frozen=True)
class SizeStrategy:
    """One way to choose. Each list is gone through from feed to feed."""

    description: str
    batch: Sequence[int]
    others: Sequence[int]
    spatial: Sequence[int]
    """For the axes of an image."""
    step: int = 0
    """How far apart dimensions of different names are kept."""
    for_signals: bool = False
    """Attention over so many steps could exhaust the memory, so it is tried only where a convolution comes first."""


SIZE_STRATEGIES = (
    SizeStrategy("different sizes", (2, 3, 1), (7, 18, 33), (64, 96, 32), step=2),
    SizeStrategy("one size for all dynamic axes but the batch", (2, 3, 1), (8, 16, 24), (64, 96, 32)),
    SizeStrategy("a batch of 1", (1,), (7, 18, 33), (64, 96, 32)),
    SizeStrategy("small sizes", (2, 3, 1), (2, 3, 4), (8, 4, 16)),
    SizeStrategy("large sizes", (2, 1), (128, 256), (224, 256)),
    SizeStrategy("a batch of 1 and large sizes", (1,), (128, 256), (224, 256)),
    SizeStrategy("the sizes of audio", (1,), (16000, 8000), (512, 640), for_signals=True),
)
"""In the order in which they are tried, until the reference runs."""


def dimension_names(shapes: Iterable[Declared | None]) -> list[str]:
    return list(dict.fromkeys(size for shape in shapes for size in shape or () if isinstance(size, str)))


class ShapePlan:
    """The shapes of a model's inputs, feed by feed."""

    def __init__(self, declared: Mapping[str, Declared | None], inputs: Inputs, usual_count: int) -> None:
        self._declared = {name: (None, None) if shape is None else shape for name, shape in declared.items()}
        self._fixed: dict[_Key, int] = {}
        self._choices = dim_choices(inputs)
        names = dimension_names(declared.values())
        for name in self._choices:
            if name not in names:
                raise InputError(f"no input has a dynamic dimension {name!r}.{did_you_mean(name, names)}")
        for name, shape in inputs.shapes.items():
            if name not in declared:
                raise InputError(f"the model has no input {name!r} to give a shape.{did_you_mean(name, declared)}")
            if not fits(tuple(shape), declared[name]):
                raise InputError(f"input {name!r} has the shape {list(declared[name] or ())}, not {list(shape)}.")
            for dim, size in zip(declared[name] or (), shape, strict=False):
                if isinstance(dim, str) and self._choices.get(dim, [size]) != [size]:
                    raise InputError(
                        f"the shape of {name!r} has {size} for {dim!r}, and dims has {self._choices[dim]}."
                    )
            self.require(name, dict(enumerate(shape)), len(shape))
            self._declared[name] = tuple(shape)
        combinations = itertools.islice(itertools.product(*self._choices.values()), _MAX_COMBINATIONS + 1)
        self._combinations = [dict(zip(self._choices, sizes, strict=True)) for sizes in combinations]
        if len(self._combinations) > _MAX_COMBINATIONS:
            raise InputError(f"dims has more than {_MAX_COMBINATIONS} combinations of sizes. List fewer.")
        self.count = max(inputs.count or usual_count, len(self._combinations))

    def require(self, name: str, sizes: Mapping[int, int], rank: int | None = None) -> bool:
        """Fix some axes of an input, unless the user has. Returns whether any of them was dynamic."""
        shape = self._declared[name]
        if rank not in (None, len(shape)):
            return False
        dynamic = {self._key(name, axis): size for axis, size in sizes.items() if not is_fixed(shape[axis])}
        self._fixed = dynamic | self._fixed
        return bool(dynamic)

    def shapes(self, way: SizeStrategy, number: int) -> Shapes:
        chosen: dict[_Key, int] = dict(self._fixed)
        chosen.update(self._combinations[number % len(self._combinations)])
        axes = [(name, axis) for name, shape in self._declared.items() for axis in range(len(shape))]
        free = [(name, axis) for name, axis in axes if not is_fixed(self._declared[name][axis])]
        others = 0
        for name, axis in sorted(free, key=lambda place: "+" in str(self._key(*place))):
            key, shape = self._key(name, axis), self._declared[name]
            if key in chosen:
                continue
            if (total := _sum_of(key, chosen)) is not None:
                chosen[key] = total
            elif axis == 0 and (len(shape) > 1 or "batch" in str(key).lower() or len(self._declared) > 1):
                chosen[key] = way.batch[number % len(way.batch)]
            elif len(shape) >= 4 and sum(not is_fixed(size) for size in shape[1:]) >= 2:
                chosen[key] = way.spatial[(number + (axis if way.step else 0)) % len(way.spatial)]
            else:
                chosen[key] = way.others[number % len(way.others)] + others * way.step
                others += 1
        return {
            name: tuple(s if isinstance(s, int) and s >= 0 else chosen[self._key(name, i)] for i, s in enumerate(shape))
            for name, shape in self._declared.items()
        }

    def _key(self, name: str, axis: int) -> _Key:
        size = self._declared[name][axis]
        is_named = isinstance(size, str) and (size in self._choices or _NAME_OF_A_SIZE.fullmatch(size))
        return str(size) if is_named else (name, axis)


def _sum_of(key: _Key, chosen: Mapping[_Key, int]) -> int | None:
    """The size of a dimension with a name such as `past_length + length`."""
    terms = [term.strip() for term in key.split("+")] if isinstance(key, str) else []
    if len(terms) < 2 or not all(term.isdecimal() or term in chosen for term in terms):
        return None
    return sum(int(term) if term.isdecimal() else chosen[term] for term in terms)
