"""Parsing YAML into a tree in which every value has its file and line.

YAML's implicit typing is not used (it reads `on` as true, `1e-5` as text and `007` as 7). A scalar stays text unless
converting it round-trips, and the field that receives it converts it to the right type.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from onnxchain.errors import InputError, did_you_mean

MAX_VALUES = 200_000
MAX_DEPTH = 50
# Inside [] or {} the braces of `${name}` would end the scalar, so they are hidden from the parser.
_OPEN = "\ue000"
_CLOSE = "\ue001"
_SHOW_BRACES = str.maketrans(_OPEN + _CLOSE, "{}")
_CONSTANTS = {"": None, "~": None, "null": None, "Null": None, "NULL": None, "true": True, "false": False}


@dataclass(frozen=True)
class Entry:
    """A config value with its location. The value is a scalar, a list of entries or a mapping of names to entries."""

    value: Any
    place: str
    """The location, such as `pipeline.yaml:12`. For a value in a mapping, the line is that of its key."""

    def error(self, message: str) -> InputError:
        """Return an `InputError` whose message starts with this entry's location."""
        return InputError(f"{self.place}: {message}" if self.place else message)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Prefix any `InputError` raised in the block with this entry's location."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from error

    def plain(self) -> Any:
        """Return the value as plain Python data, without locations."""
        if isinstance(self.value, dict):
            return {key: entry.plain() for key, entry in self.value.items()}
        return [entry.plain() for entry in self.value] if isinstance(self.value, list) else self.value

    def mapping(self, what: str, keys: Collection[str] | None = None, noun: str = "key") -> dict[str, Entry]:
        """Return the entries of a mapping, allowing only `keys` if given. Null counts as an empty mapping."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"{what} must be a mapping of names to values, not {self._kind()}.")
        for key, entry in self.value.items():
            if keys is not None and key not in keys:
                raise entry.error(f"unknown {noun} {key!r} in {what}.{did_you_mean(key, keys)}")
        return dict(self.value)

    def items(self) -> list[Entry]:
        """Return the entries of a list. A single value counts as a list of one, and null as an empty list."""
        return list(self.value) if isinstance(self.value, list) else [] if self.value is None else [self]

    def text(self, what: str) -> str:
        """Return a non-empty scalar as a string. `what` names it in the error for any other value."""
        if self.value is None or self.value == "" or isinstance(self.value, dict | list):
            raise self.error(f"{what} must be a name or a path, not {self._kind()}.")
        return str(self.value).lower() if isinstance(self.value, bool) else str(self.value)

    def _kind(self) -> str:
        if isinstance(self.value, dict | list):
            return "a mapping" if isinstance(self.value, dict) else "a list"
        return "empty" if self.value in (None, "") else repr(self.value)


ABSENT = Entry(None, "")
"""What stands for a key that a config leaves out."""


def wrap(value: Any, place: str) -> Entry:
    """Convert plain Python data to an entry, with `place` as the location of every value."""
    if isinstance(value, dict):
        return Entry({str(key): wrap(item, place) for key, item in value.items()}, place)
    return Entry([wrap(item, place) for item in value] if isinstance(value, list | tuple) else value, place)


def parse(data: bytes | str, name: str, with_lines: bool = True) -> Entry:
    """Parse a YAML document. Locations have the form `name:line`, or only `name` without `with_lines`."""
    return _Parser(name, with_lines).parse(data)


class _Parser:
    def __init__(self, name: str, with_lines: bool) -> None:
        self._name = name
        self._with_lines = with_lines
        self._count = 0

    def parse(self, data: bytes | str) -> Entry:
        try:
            loader = yaml.SafeLoader(data)
            loader.buffer = re.sub(r"\$\{([^{}\s]*)\}", rf"${_OPEN}\1{_CLOSE}", loader.buffer)
            root = loader.get_single_node()
        except yaml.MarkedYAMLError as error:
            problem = "a tab. Indent with spaces" if "'\\t'" in str(error.problem) else error.problem
            context = f" ({error.context})" if error.context and problem == error.problem else ""
            raise InputError(f"{self._place(error.problem_mark)}: not valid YAML: {problem}{context}.") from error
        except yaml.YAMLError as error:
            raise InputError(f"{self._name} is not UTF-8 text. Save it as UTF-8.") from error
        except RecursionError as error:
            raise InputError(f"{self._name}: values are nested more than {MAX_DEPTH} deep.") from error
        return Entry(None, self._name) if root is None else self._convert(root, self._place(root.start_mark), 0)

    def _place(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if mark and self._with_lines else self._name

    def _convert(self, node: yaml.Node, place: str, depth: int) -> Entry:
        self._count += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: values are nested more than {MAX_DEPTH} deep, or an alias contains itself.")
        if self._count > MAX_VALUES:
            raise InputError(f"{self._name}: its aliases expand to more than {MAX_VALUES:,} values.")
        if node.tag.startswith(("!", "tag:yaml.org,2002:python")):
            raise InputError(f"{place}: the tag {node.tag!r} means nothing here. Write a plain value.")
        if isinstance(node, yaml.SequenceNode):
            return Entry([self._convert(item, self._place(item.start_mark), depth + 1) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            return Entry(self._mapping(node, depth), place)
        text = node.value.translate(_SHOW_BRACES)
        return Entry(text if getattr(node, "style", None) else _scalar(text), place)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Entry]:
        own: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key, value in node.value:
            place = self._place(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be plain text.")
            if ":" in key.value and not key.style and value.start_mark.index == key.end_mark.index:
                raise InputError(f"{place}: {key.value!r} has no value. Put a space after the colon.")
            entry = self._convert(value, place, depth + 1)
            name = key.value.translate(_SHOW_BRACES)
            if key.tag == "tag:yaml.org,2002:merge":
                for other in entry.items():
                    merged = other.mapping("what `<<` merges") | merged
            elif name in own:
                raise entry.error(f"the key {name!r} is there twice, first at {own[name].place}.")
            else:
                own[name] = entry
        return merged | own


def _scalar(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if re.fullmatch(r"0|-?[1-9]\d{0,30}", text, re.ASCII):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+", text) and str(float(text)) == text:
        return float(text)
    return text
