"""Launches of one kernel that differ only in numbers, as one spec with a size for each."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Sequence
from typing import Any

from autotune.capture import data
from autotune.capture.arguments import Arguments, Keys
from autotune.capture.log import Launch
from autotune.model.device import Device
from autotune.model.plan import OUTPUTS
from autotune.model.trial import Size
from autotune.spec import yamlio
from autotune.spec.model import LOCALS

_NUMBER = "launch"
"""The size that picks among values that size nothing."""
_FUNCTIONS = {"min", "max", "abs", "ceil", "floor", "log2", "sqrt", "cdiv", "roundup"}


def launch_keys(launch: Launch, arguments: Arguments, searched: bool) -> Keys:
    """`searched` is whether other local sizes are to be tried."""
    keys: Keys = {"args": arguments.args, "global": launch.items}
    keys |= {"global_offset": launch.offset} if any(launch.offset) else {}
    keys |= {"local": launch.local} if launch.local and not searched else {}
    ragged = any(items % group for items, group in zip(launch.items, launch.local, strict=False))
    return keys | ({"nonuniform": True} if ragged else {})


def form_of(value: Any) -> object:
    """The same for keys that differ only in their numbers."""
    if isinstance(value, dict):
        return tuple((name, form_of(part)) for name, part in value.items())
    if isinstance(value, list):
        return tuple(map(form_of, value))
    return type(value) if type(value) in (int, float) else value


def _extents(keys: Keys) -> list[int]:
    shapes = (length for arg in keys["args"] for length in arg.get("shape", ()))
    return [*shapes, *keys["global"], *keys.get("local", ())]


class _Sizes:
    """Gives a name to each extent that differs between the launches.

    Sizes are stored in databases. Any other number may be a key or a seed, and stays in the spec.
    """

    def __init__(self, each: Sequence[Keys], taken: set[str]) -> None:
        self.columns: dict[str, tuple[int, ...]] = {}
        self._count, self._taken = len(each), taken
        self._extents = {*zip(*map(_extents, each), strict=True)}

    def named(self, name: str, column: tuple[int, ...]) -> str:
        same = (known for known, values in self.columns.items() if values == column)
        if len({*column}) > 1 and (known := next(same, None)):
            return known
        while name in self._taken or name in self.columns or keyword.iskeyword(name):
            name += "_"
        self.columns[name] = column
        return name

    def number(self) -> str:
        return self.named(_NUMBER, tuple(range(self._count)))

    def merged(self, values: Sequence[Any], name: str) -> Any:
        if all(value == values[0] for value in values):
            return values[0]
        if isinstance(first := values[0], dict):
            name = first.get("name", name) if isinstance(first.get("name"), str) else name
            words = {"value": name, "shape": f"{name}_size"}
            return {
                key: self.merged([value[key] for value in values], words.get(key, f"{name}_{key}"))
                for key in first
            }
        if isinstance(first, list):
            lanes = enumerate(zip(*values, strict=True))
            return [self.merged(lane, f"{name}_{at}" if first[1:] else name) for at, lane in lanes]
        if isinstance(first, int) and tuple(values) in self._extents:
            return self.named(re.sub(r"\W", "_", name), tuple(values))
        number = self.number()
        tests = (f"{value} if {number} == {at} else " for at, value in enumerate(values[:-1]))
        return "".join(tests) + str(values[-1])


def _other_groups(launches: Sequence[Launch], device: Device) -> Keys:
    """Params whose default is the program's own local size, so that it is the baseline."""
    params = {}
    for axis, own in enumerate(launches[0].local):
        counts = {launch.items[axis] for launch in launches}
        groups = range(1, min(device.max_work_group_size, max(counts)) + 1)
        even = [group for group in groups if any(count % group == 0 for count in counts)]
        params[LOCALS[axis]] = list(dict.fromkeys([own, *even]))
    return params


def spec_keys(
    launches: Sequence[Launch], each: Sequence[Keys], passed: Sequence[str], device: Device
) -> Keys:
    """`each` has the `launch_keys` of each, which are of one form."""
    args = list(zip(*(keys["args"] for keys in each), strict=True))
    taken = {*LOCALS, *device.limits, *data.RESERVED, *_FUNCTIONS}
    sizes = _Sizes(each, taken | {arg[0]["name"] for arg in args if "value" not in arg[0]})
    # Scalars first, as a size reads best under the kernel's own name for it.
    scalars = {at: sizes.merged(arg, "") for at, arg in enumerate(args) if "value" in arg[0]}
    merged = [scalars.get(at) or sizes.merged(arg, "") for at, arg in enumerate(args)]
    step: Keys = {"kernel": launches[0].kernel}
    for key in (key for key in ("global", "global_offset", "local") if key in each[0]):
        axes = zip("xyz", zip(*(keys[key] for keys in each), strict=True), strict=False)
        step[key] = [sizes.merged(column, f"{key}_{axis}") for axis, column in axes]
    if not sizes.columns:  # one that `load` can tell from an array
        at, out = next(p for p in enumerate(merged) if p[1].get("role") in OUTPUTS)
        name = sizes.named(f"{out['name']}_size", (out["shape"][0],) * len(each))
        merged[at] = out | {"shape": [name, *out["shape"][1:]]}
    if len({*zip(*sizes.columns.values(), strict=True)}) < len(each):
        sizes.number()
    rows = zip(*sizes.columns.values(), strict=True)
    listed: list[Size] = [dict(zip(sizes.columns, row, strict=True)) for row in rows]
    keys: Keys = step if len(passed) == len(args) else {"steps": [step | {"args": [*passed]}]}
    keys |= {"nonuniform": True} if "nonuniform" in each[0] else {}
    # The other numbers are right only at these sizes.
    rules = [f"{name} in {sorted({*column})}" for name, column in sizes.columns.items()]
    if "local" not in step and launches[0].local:
        keys["params"] = _other_groups(launches, device)
        rules.append(f"{LOCALS[0]} > 0")
    return {"sizes": listed, **keys, "constraints": rules, "args": merged}


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(k)}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    plain = isinstance(value, str) and re.fullmatch(r"-?[\w./]([\w./=-]|:\w)*", value, re.ASCII)
    return str(value) if plain and yamlio.scalar(value) == value else json.dumps(value)


def as_yaml(keys: Keys, remarks: dict[str, str]) -> str:
    """`remarks` go above their keys."""
    lines = []
    for key, value in keys.items():
        lines += [f"# {line}" for line in remarks.get(key, "").splitlines()]
        if key in ("sizes", "args", "options", "steps"):
            lines += [f"{key}:", *(f"  - {_flow(item)}" for item in value)]
        elif key == "params":
            lines += [f"{key}:", *(f"  {name}: {_flow(some)}" for name, some in value.items())]
        else:
            lines.append(f"{key}: {_flow(value)}")
    return "\n".join(lines) + "\n"
