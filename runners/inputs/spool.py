"""Feeds and outputs kept in a temporary file, so that a long series can be read again without being in memory."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxchain.loaders.graph.dtypes import raw_bytes
from onnxchain.loaders.graph.weights import ScratchFile, Span
from onnxchain.runners.array_json import pack, unpack


class Spool:
    """A list on disk that can only grow. Its items are arrays, or lists and mappings of them."""

    def __init__(self) -> None:
        self._file = ScratchFile()
        self._entries: list[Span] = []
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        packed, layouts = json.loads(self._entries[index].read())
        arrays = {
            key: np.frombuffer(Span(self._file, offset, length).read(), dtype).reshape(shape)
            for key, (dtype, shape, offset, length) in layouts.items()
        }
        return unpack(packed, arrays)

    def append(self, item: Any) -> None:
        arrays: dict[str, Any] = {}
        packed, layouts = pack(item, arrays), {}
        for key, array in arrays.items():
            native = array.astype(array.dtype.newbyteorder("="), copy=False)
            span = self._file.append([raw_bytes(native)] if array.size else [], array.nbytes)
            layouts[key] = native.dtype.str, array.shape, span.offset, span.length
            self.nbytes += array.nbytes
        entry = json.dumps([packed, layouts]).encode()
        self._entries.append(self._file.append([memoryview(entry)], len(entry)))


class Replayable:
    """An iterable that gives the same items on every pass, although its source is read only once, and lazily."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = iter(source)
        self._seen = Spool()
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self._seen) and not self._read_one():
                return
            yield self._seen[index]

    def __bool__(self) -> bool:
        return bool(self._seen) or self._read_one()

    def _read_one(self) -> bool:
        if self._failure is not None:  # a generator that has raised looks finished, which would cut the next pass short
            raise self._failure
        try:
            self._seen.append(next(self._source))
        except StopIteration:
            return False
        except Exception as error:
            self._failure = error
            raise
        return True
