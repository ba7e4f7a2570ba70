"""Choose sizes for the dynamic dimensions of generated feeds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxchain.errors import InputError, did_you_mean
from onnxchain.name_patterns import by_name
from onnxchain.runners.inputs.feeds import dimension_names, fits, is_fixed
from onnxchain.runners.inputs.generated.size_solver import Axis, Shapes
from onnxchain.runners.inputs.spec import Inputs, dim_choices

Declared = Sequence[int | str | None]
_Key = str | tuple[str, int]
_DIMENSION_NAME = re.compile(r".*[^\W\d].*")
_MAX_COMBINATIONS = 1000


@dataclass(frozen=True)
class SizeStrategy:
    """Candidate sizes for each kind of dynamic axis. Successive feeds cycle through each list."""

    description: str
    batch: Sequence[int]
    others: Sequence[int]
    """The sizes for axes that are neither batch nor spatial, such as a sequence length."""
    spatial: Sequence[int]
    """The sizes for the spatial axes of an image."""
    step: int = 0
    """The increment that gives differently named dimensions different sizes. With 0, they get the same size."""
    for_signals: bool = False
    """Try this strategy only if an input goes into a Conv or an STFT. Attention directly over so many time steps could
    exhaust the memory."""


SIZE_STRATEGIES = (
    SizeStrategy("different sizes", (2, 3, 1), (7, 18, 33), (64, 96, 32), step=2),
    SizeStrategy("one size for all dynamic axes but the batch", (2, 3, 1), (8, 16, 24), (64, 96, 32)),
    SizeStrategy("a batch of 1", (1,), (7, 18, 33), (64, 96, 32)),
    SizeStrategy("small sizes", (2, 3, 1), (2, 3, 4), (8, 4, 16)),
    SizeStrategy("large sizes", (2, 1), (128, 256), (224, 256)),
    SizeStrategy("a batch of 1 and large sizes", (1,), (128, 256), (224, 256)),
    SizeStrategy("the sizes of audio", (1,), (16000, 8000), (512, 640), for_signals=True),
)
"""The strategies in the order in which they are tried, until the reference model runs."""


class ShapePlan:
    """Chooses the input shapes of each feed, from the declared shapes and the user's `dims` and `shapes`."""

    def __init__(self, declared: Mapping[str, Declared | None], inputs: Inputs, usual_count: int) -> None:
        self._declared = {name: (None, None) if shape is None else shape for name, shape in declared.items()}
        self._fixed: dict[_Key, int] = {}
        self._choices = dim_choices(inputs)
        names = dimension_names(declared.values())
        for name in self._choices:
            if name not in names:
                raise InputError(f"no input has a dynamic dimension {name!r}.{did_you_mean(name, names)}")
        for name, shape in by_name(inputs.shapes, declared, "the model has no input {} to give a shape.").items():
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
        """Fix the sizes of some axes of an input, and return whether any of those axes was dynamic.

        Sizes that the user or an earlier call has set take precedence. Nothing changes if `rank` is given and differs
        from the input's rank.
        """
        shape = self._declared[name]
        if rank not in (None, len(shape)):
            return False
        dynamic = {self._key(name, axis): size for axis, size in sizes.items() if not is_fixed(shape[axis])}
        self._fixed = dynamic | self._fixed
        return bool(dynamic)

    def shapes(self, strategy: SizeStrategy, number: int) -> Shapes:
        """Return the shape of every input for the feed with index `number`."""
        chosen: dict[_Key, int] = dict(self._fixed)
        chosen.update(self._combinations[number % len(self._combinations)])
        others = 0
        for name, axis in self.free_axes():
            key, shape = self._key(name, axis), self._declared[name]
            if key in chosen:
                continue
            if self.is_batch((name, axis)):
                chosen[key] = strategy.batch[number % len(strategy.batch)]
            elif len(shape) >= 4 and sum(not is_fixed(size) for size in shape[1:]) >= 2:
                chosen[key] = strategy.spatial[(number + (axis if strategy.step else 0)) % len(strategy.spatial)]
            else:
                chosen[key] = strategy.others[number % len(strategy.others)] + others * strategy.step
                others += 1
        return {
            name: tuple(s if isinstance(s, int) and s >= 0 else chosen[self._key(name, i)] for i, s in enumerate(shape))
            for name, shape in self._declared.items()
        }

    def free_axes(self) -> list[Axis]:
        """Return the dynamic axes whose sizes neither the user nor `require` has set."""
        axes = ((name, i) for name, shape in self._declared.items() for i, s in enumerate(shape) if not is_fixed(s))
        return [axis for axis in axes if self._key(*axis) not in self._fixed and self._key(*axis) not in self._choices]

    def is_batch(self, axis: Axis) -> bool:
        shape, key = self._declared[axis[0]], self._key(*axis)
        return "batch" in str(key).lower() or (axis[1] == 0 and (len(shape) > 1 or len(self._declared) > 1))

    def resized(self, shapes: Shapes, sizes: Mapping[Axis, int]) -> Shapes:
        """Return the shapes with new sizes for some free axes, and for all axes that share their names."""
        new = {self._key(*axis): size for axis, size in sizes.items()}
        return {n: tuple(new.get(self._key(n, i), s) for i, s in enumerate(shape)) for n, shape in shapes.items()}

    def _key(self, name: str, axis: int) -> _Key:
        """Return a dimension's symbolic name, which axes of equal size share, or (input, axis) if it has none."""
        size = self._declared[name][axis]
        is_named = isinstance(size, str) and (size in self._choices or _DIMENSION_NAME.fullmatch(size))
        return str(size) if is_named else (name, axis)
