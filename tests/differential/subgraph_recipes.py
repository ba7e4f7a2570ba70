"""Recipes with subgraphs."""

import numpy as np

from differential.builder import Builder, recipe, require
from differential.tensor_recipes import change_rank, clip, concat, slicing, transpose, unary


@recipe(3)
def branch(b, x):
    require(b.depth < 2)
    condition = b.const(b.chance(), bool) if b.chance(0.3) else b.comparison(b.any_size(x, 1), b.const(b.pick(1, 2)))
    bodies, inners = {}, [Builder(b.rng, b.opset, b.feeds, b) for _ in range(2)]  # so they use the same names
    for key, inner in zip(("then_branch", "else_branch"), inners, strict=True):
        result = inner.grow(b.pick(0, 1, 2), x)
        require(b.opset >= 11 or inner.everywhere(lambda *pair: pair[0].shape == pair[1].shape, x, result))
        bodies[key] = inner.body([], [result if result.dtype == x.dtype else inner.cast(result, x.dtype)])
    b.serial, b.feeds = max(inner.serial for inner in inners), inners[0].feeds & inners[1].feeds
    return with_peak_of(inners, b.op("If", condition, **bodies))


@recipe(2)
def loop(b, x):
    require(b.depth < 2)
    count = b.const(b.pick(0, 1, 2, 3)) if b.chance() else b.op("Squeeze", b.size(x, b.axis(x.rank)), axes=[0])
    require(b.everywhere(lambda n: n < 5, count))
    go, inner = b.const(True, bool), Builder(b.rng, b.opset, b.feeds, b)
    inner.serial += 1
    counter, again = (inner.define(dict.fromkeys(b.feeds, np.array(first))) for first in (0, True))
    state = inner.define(x.arrays, rounded=x.dtype.kind == "f", peak=x.peak)
    inner.pool += [state, counter]
    # Only recipes that stay safe when the state is not what it was in the first iteration.
    result = state
    for _ in range(b.pick(1, 2)):
        result = b.pick(unary, transpose, concat, slicing, change_rank, clip)(inner, result)
    require(result.dtype == x.dtype and result.rank == x.rank)
    scanned = [inner.op(b.pick("Shape", "Size", "Identity"), state)] * b.everywhere(lambda n: n > 0, count)
    body = inner.body([counter.info(), again.info(), state.info(with_rank=False)], [again, result, *scanned])
    b.serial, b.feeds = inner.serial, inner.feeds
    results = b.op("Loop", count, go, x, outputs=1 + len(scanned), body=body)
    b.pool += [with_peak_of([inner], value) for value in results]
    return results[0]


def with_peak_of(inners, value):
    value.peak = max(value.peak, *(other.peak for inner in inners for other in inner.values.values()))
    return value
