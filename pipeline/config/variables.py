"""Expanding `${name}` variables in a config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import PurePath

from onnxchain.errors import did_you_mean
from onnxchain.pipeline.config.document import MAX_DEPTH, MAX_VALUES, Entry

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")


class Variables:
    """A config's variables.

    A value that is exactly one `${name}` is replaced by the variable's value, even a list or a mapping. Inside a longer
    string, the value is inserted as text. `$${name}` gives a literal `${name}`.
    """

    def __init__(self, declared: Mapping[str, Entry]) -> None:
        self._declared = declared
        self._expanding: list[str] = []
        self._work = 0

    def expand(self, entry: Entry) -> Entry:
        """Return an entry with the variables replaced in all of its keys and values."""
        self._work += 1 + (len(entry.value) // 100 if isinstance(entry.value, str) else 0)
        if self._work > MAX_VALUES:
            raise entry.error(f"the variables expand to more than {MAX_VALUES:,} values.")
        if isinstance(entry.value, dict):
            expanded: dict[str, Entry] = {}
            for key, item in entry.value.items():
                name = self._in_text(key, item)
                if name in expanded:
                    raise item.error(f"the key {name!r} is there twice, first at {expanded[name].place}.")
                expanded[name] = self.expand(item)
            return Entry(expanded, entry.place)
        if isinstance(entry.value, list):
            return Entry([self.expand(item) for item in entry.value], entry.place)
        if not isinstance(entry.value, str):
            return entry
        if (whole := _REFERENCE.fullmatch(entry.value)) and not whole[1]:
            return Entry(self._value(whole[2], entry).value, entry.place)
        return Entry(self._in_text(entry.value, entry), entry.place)

    def _in_text(self, text: str, entry: Entry) -> str:
        def replacement(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            value = Entry(self._value(match[2], entry).value, entry.place)
            return "" if value.value == "" else value.text(f"inside a string, the variable {match[2]!r}")

        return _REFERENCE.sub(replacement, text)

    def _value(self, name: str, used_at: Entry) -> Entry:
        if name not in self._declared and name.partition(".")[0] in self._declared:
            whole, _, part = name.rpartition(".")
            return _part(Entry(self._value(whole, used_at).value, used_at.place), whole, part)
        if name not in self._declared:
            hint = did_you_mean(name, self._declared) or " Declare it under vars."
            raise used_at.error(f"unknown variable {name!r}.{hint}")
        if name in self._expanding or len(self._expanding) > MAX_DEPTH:
            raise used_at.error(f"the variable {name!r} depends on itself: {' → '.join([*self._expanding, name])}.")
        self._expanding.append(name)
        value = self.expand(self._declared[name])
        self._expanding.pop()
        return value


def _part(value: Entry, name: str, part: str) -> Entry:
    """Resolve `${name.part}`: a key of a mapping, or the `stem` of a path."""
    parts: dict[str, Entry] = value.value if isinstance(value.value, dict) else {}
    if isinstance(value.value, str):
        parts = {"stem": Entry(PurePath(value.value).stem, value.place)}
    if part not in parts:
        raise value.error(f"the variable {name!r} has no {part!r}.{did_you_mean(part, parts)}")
    return parts[part]
