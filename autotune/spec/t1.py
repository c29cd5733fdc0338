"""The autotuning community's T1 input format, with Kernel Tuner's additions, as a spec."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import SpecError
from autotune.spec import dtypes
from autotune.spec.expr import Expr, truth
from autotune.spec.fields import listed
from autotune.spec.headers import Inliner
from autotune.spec.model import Spec
from autotune.spec.read import MAX_VALUES, make_spec
from autotune.spec.scopes import scopes
from autotune.spec.signature import kernels_in, role_of
from autotune.spec.source import read_text, without_comments

_ROLES = {"ReadOnly": "in", "WriteOnly": "inout", "ReadWrite": "inout"}
"""A T1 output has its own initial data, on which the kernel may rely."""


def from_t1(data: Mapping[str, Any], path: Path) -> Spec:
    try:
        return _convert(data, path)
    except SpecError:
        raise
    except KeyError as problem:
        raise SpecError(f"{path}: {problem} is missing or unknown; see the T1 schema") from None
    except (TypeError, AttributeError, IndexError, ValueError) as problem:
        raise SpecError(f"{path}: does not follow the T1 schema: {problem}") from None


def _convert(data: Mapping[str, Any], path: Path) -> Spec:
    kernel, space, where = data["KernelSpecification"], data["ConfigurationSpace"], str(path)
    if kernel["Language"] != "OpenCL":
        raise SpecError(f"{where}: Language: is {kernel['Language']}; only OpenCL can be tuned")
    folder = path.resolve().parent
    places = [folder / kernel["KernelFile"], folder.parent / kernel["KernelFile"]]
    source = next((place for place in places if place.is_file()), places[0])
    code = without_comments(
        Inliner([], where).inline(read_text(source, f"{where}: KernelFile"), source.parent)
    )
    params = {
        p["Name"]: _values(p["Values"], f"{where}: {p['Name']}.Values")
        for p in space["TuningParameters"]
    }
    problem = listed(kernel.get("ProblemSize"))

    def plain(text: object) -> str:
        """Without what only Kernel Tuner's Python could evaluate."""
        text = re.sub(
            r"ProblemSize(?:\[(\d)\])?", lambda m: f"({problem[int(m[1] or 0)]})", str(text)
        )
        pick: dict[str, Callable[..., Any]] = {"max": max, "min": min}
        return re.sub(r"\b(max|min)\((\w+)\)", lambda m: str(pick[m[1]](params[m[2]])), text)

    axes = "XYZ"[
        : max(
            len(problem),
            *(max("XYZ".index(a) for a in kernel[key]) + 1 for key in ("GlobalSize", "LocalSize")),
        )
    ]
    local = [plain(kernel["LocalSize"].get(axis, 1)) for axis in axes]
    items = stated = [plain(kernel["GlobalSize"].get(axis, 1)) for axis in axes]
    if kernel.get("GlobalSizeType", "OpenCL") != "OpenCL":
        items = stated = [f"({n}) * ({group})" for n, group in zip(stated, local, strict=True)]
    if problem:
        divisors = (
            [plain(d) for d in kernel.get(f"GridDiv{axis}") or [group]]
            for axis, group in zip(axes, local, strict=True)
        )
        extents = [*problem, 1, 1]
        items = [
            f"cdiv({n}, ({')*('.join(d)})) * ({g})"
            for n, d, g in zip(extents, divisors, local, strict=False)
        ]

    parameters = kernels_in(code).get(kernel["KernelName"]) or []
    args, makers = [], {}
    for at, argument in enumerate(kernel.get("Arguments", [])):
        name = argument.get("Name", f"arg{at}")
        dtype = "uint8" if argument["Type"] == "bool" else argument["Type"]
        arg = {
            "name": name,
            "dtype": dtypes.spell(*(dtypes.parse_c(dtype) or ("", 1)))
            if dtype.startswith("float")
            else dtype,
        }
        if argument["MemoryType"] == "Scalar":
            arg["value"] = argument["FillValue"]
        else:
            guess = (
                "in" if at < len(parameters) and role_of(parameters[at], code) == "in" else "inout"
            )
            role = (
                "inout" if argument.get("Output") else _ROLES.get(argument.get("AccessType"), guess)
            )
            arg |= {
                "role": "local" if argument["MemoryType"] == "Local" else role,
                "shape": [plain(argument["Size"])],
            }
            if arg["role"] != "local" and (fill := argument.get("FillType")):
                if fill == "Constant":
                    arg["fill"] = argument["FillValue"]
                elif fill == "Random":
                    arg["range"] = _random_range(argument, arg["dtype"])
                else:
                    makers[name] = _maker(argument, arg, folder, where)
        args.append(arg)

    by_name = {arg["name"]: arg for arg in args}
    references = kernel.get("ReferenceArguments", [])
    expected = {
        r["TargetName"]: _maker(r, by_name[r["TargetName"]], folder, where) for r in references
    }
    unchecked = {arg["name"]: None for arg in args if arg.get("role") == "inout"}
    spec = {
        "source": str(source),
        "kernel": kernel["KernelName"],
        "params": params,
        "constraints": [
            plain(condition["Expression"]) for condition in space.get("Conditions", [])
        ],
        "options": [
            *kernel.get("CompilerOptions", []),
            *["-Dkernel_tuner=1"] * ("kernel_tuner" in code),
        ],
        "global": items,
        "local": local,
        "args": args,
        "inputs": (lambda: {name: make() for name, make in makers.items()}) if makers else None,
        "reference": (lambda: unchecked | {name: make() for name, make in expected.items()})
        if expected
        else None,
        "tolerance": _tolerance(references),
    }
    made = make_spec(spec, path.stem, where, path.resolve(), required=())
    if problem and not any(kernel.get(f"GridDiv{axis}") for axis in axes):
        # Entries may be stored under the hash that the grid of GlobalSize gives.
        with suppress(SpecError):
            other = make_spec(spec | {"global": stated}, path.stem, where, made.path, required=())
            same = _launches_alike(other, made)
            return made._replace(earlier=(other.earlier or (other.version,)) if same else ())
    return made


def _launches_alike(spec: Spec, other: Spec) -> bool:
    """Whether each valid config of a spec has the same global size in the other."""
    local = spec.local_size or ()
    names = {
        name for part in (*local, *spec.global_size, *other.global_size) for name in part.names
    }
    rules = [rule for rule in spec.constraints if rule.names <= names]
    for scope in scopes(spec, names):
        groups, ours, theirs = (
            np.ceil([part(scope) for part in parts])
            for parts in (local, spec.global_size, other.global_size)
        )
        differs = (ours != theirs).any() and groups.all() and not (ours % groups).any()
        if differs and all(truth(rule(scope)) for rule in rules):
            return False
    return True


def _random_range(argument: Mapping[str, Any], dtype: str) -> list[float]:
    """From 0 up to FillValue, which an integer never reaches: it may be an array's length."""
    base, bound = (dtypes.parse(dtype) or ("uint8", 1))[0], argument.get("FillValue")
    if base.startswith("float"):
        return sorted([0, bound or 1])
    if argument["Type"] == "bool":
        return [0, 2]
    if not bound:
        return [1, 101]
    limits = np.iinfo(base)
    # A bound of 1 would leave only zeros, with which a wrong config looks right.
    low, high = (0, max(math.ceil(bound), 2)) if bound > 0 else (math.ceil(bound), 1)
    return [max(low, limits.min), min(high, limits.max + 1)]


def _tolerance(references: list[Mapping[str, Any]]) -> dict[str, float]:
    """The strictest threshold given. A limit on the sum of differences holds for each one too."""
    given = [r for r in references if "ValidationThreshold" in r]
    if not given:
        return {}
    strictest = min(given, key=lambda reference: reference["ValidationThreshold"])
    relative = strictest.get("ValidationMethod") == "SideBySideRelativeComparison"
    return {"rtol": 0.0, "atol": 0.0} | {
        "rtol" if relative else "atol": strictest["ValidationThreshold"]
    }


def _maker(
    argument: Mapping[str, Any], arg: Mapping[str, Any], folder: Path, where: str
) -> Callable[[], Any]:
    """A function that gives an argument's data."""
    where = f"{where}: {argument.get('Name')}"
    dtype, lanes = dtypes.parse(arg["dtype"]) or ("uint8", 1)
    count = int(Expr(arg["shape"][0], (), f"{where}.Size")({})) * lanes
    match argument["FillType"]:
        case "Constant":
            value = argument["FillValue"]
            return lambda: np.full(count, value, dtype)
        case "BinaryRaw":
            file = folder / argument["DataSource"]
            return lambda: np.fromfile(file, dtype)
        case "Generator":
            element = Expr(argument["DataSource"], ["i"], f"{where}.DataSource")
            return lambda: np.broadcast_to(element({"i": np.arange(count, dtype=float)}), count)
    raise SpecError(
        f"{where}.FillType: {argument['FillType']} is not supported here; use Constant, "
        "Generator or BinaryRaw"
    )


def _values(text: object, where: str) -> list[Any]:
    """Lists, ranges, their sums, and simple comprehensions, without `eval`."""

    def number(node: ast.expr, scope: Mapping[str, Any]) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        value = Expr(
            {"true": "1", "false": "0"}.get(word := ast.unparse(node), word), scope, where
        )(scope)
        return int(value) if value % 1 == 0 else float(value)

    def items(node: ast.expr) -> list[Any]:
        match node:
            case ast.List(parts) | ast.Tuple(parts):
                return [number(part, {}) for part in parts]
            case ast.BinOp(left, ast.Add(), right):
                return items(left) + items(right)
            case ast.Call(ast.Name("list"), [inner]):
                return items(inner)
            case ast.Call(ast.Name("range"), bounds):
                return list(range(*(number(bound, {}) for bound in bounds))[: MAX_VALUES + 1])
            case ast.ListComp(element, [ast.comprehension(ast.Name(name), source, tests)]):
                scopes = ({name: float(value)} for value in items(source))
                return [
                    number(element, s) for s in scopes if all(number(test, s) for test in tests)
                ]
        return [number(node, {})]

    try:
        return items(ast.parse(str(text).strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise SpecError(f"{where}: write a list, such as [1, 2, 4], or a range()") from None
