"""Reading YAML as plain, bounded data. Specs and databases both come through here.

Values are built from libyaml's events, which is several times faster than `yaml.safe_load` and
lets us refuse repeated keys, tags and alias bombs, and read `1e6` as a number.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import AutotuneError

MAX_BYTES = 32 << 20
MAX_ALIASED_VALUES = 100_000
MAX_DEPTH = 32

_WORDS: dict[str, object] = {"": None, "~": None, "null": None}
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|0x[\da-fA-F]+", re.ASCII)
_SLIPS = {
    b"\t": "use spaces, not tabs",
    b"\xc2\xa0": "replace the no-break space with a plain one",
    b"```": "remove the ``` lines",
}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def scalar(text: str) -> Any:
    """An unquoted word as a number, a boolean, None, or itself."""
    if len(text) > 64 or not _NUMBER.fullmatch(text):
        return _WORDS.get(text.lower(), text)
    if text.startswith("0x"):
        return int(text, 16)
    text = text.replace("_", "")
    if text.lstrip("+-").isdigit():
        return int(text)
    number = float(text)
    return int(number) if "." not in text and number.is_integer() and number < 2**53 else number


def read(path: Path, error: type[AutotuneError]) -> Any:
    """The one document in a file. Any fault is raised as `error`, naming the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as problem:
        raise error(f"{path}: cannot be read: {problem.strerror}") from None
    if len(data) > MAX_BYTES:
        raise error(f"{path}: is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _Builder(data).document()
    except yaml.YAMLError as problem:
        raise error(f"{path}: {_explain(problem, data)}") from None


def _explain(problem: yaml.YAMLError, data: bytes) -> str:
    if re.search(rb"^(<{7}|>{7})", data, re.MULTILINE):
        return "holds merge conflict markers; finish the merge or restore the file"
    if isinstance(problem, yaml.MarkedYAMLError) and problem.problem_mark:
        line = problem.problem_mark.line
        near = b"".join(data.splitlines()[max(line - 1, 0) : line + 1])
        mends = [mend for mark, mend in _SLIPS.items() if mark in near]
        cause = " ".join(filter(None, (problem.problem, problem.context)))
        return "; ".join([f"line {line + 1}: {cause}", *mends])
    return f"is not UTF-8 text ({str(problem).splitlines()[0]}); save it as UTF-8"


def _refuse(event: Any, why: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=why, problem_mark=event.start_mark)


class _Builder:
    def __init__(self, data: bytes) -> None:
        self._next: Any = _Loader(data).get_event
        self._scalars: dict[str, Any] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = self._aliased = 0

    def document(self) -> Any:
        found = None
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) is not None:
                if found is not None:
                    raise _refuse(event, "a second document starts here; keep one per file")
                found = value
        return found

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if event.tag:
            raise _refuse(event, f"the tag {event.tag} is not allowed; write plain data")
        before = self._values
        self._values += 1
        if kind is yaml.ScalarEvent:
            value = text = event.value
            if not event.style and (value := self._scalars.get(text)) is None:
                value = self._scalars[text] = scalar(text)
        elif depth > MAX_DEPTH:
            raise _refuse(event, f"nested more than {MAX_DEPTH} deep")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while type(key := self._next()) is yaml.ScalarEvent:
            if (name := key.value) in mapping:
                raise _refuse(key, f"the key '{name}' is repeated; keep one")
            mapping[name] = self._value(self._next(), depth)
        if type(key) is not yaml.MappingEndEvent:
            raise _refuse(key, "a key must be a word")
        return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _refuse(event, f"the alias *{event.anchor} has no anchor before it")
        value, count = self._anchors[event.anchor]
        self._values += count
        self._aliased += count
        if self._aliased > MAX_ALIASED_VALUES:
            raise _refuse(event, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value
