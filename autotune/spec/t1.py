"""The autotuning community's T1 input format, with Kernel Tuner's additions, as a spec."""

import ast
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import SpecError
from autotune.spec import dtypes
from autotune.spec.builds import is_declared
from autotune.spec.expr import Expr
from autotune.spec.fields import listed
from autotune.spec.frontend.ask import ask
from autotune.spec.frontend.facts import Question
from autotune.spec.headers import Inliner
from autotune.spec.keys import MAX_VALUES
from autotune.spec.source import read_text, without_comments
from autotune.spec.spelling import is_spelled_out, shown_role

Keys = dict[str, Any]

_TYPES = {"bool": "uint8", "float16": "float32x16"}
"""T1 has OpenCL's names, which a spec takes too unless numpy has the same."""
_ROLES = {"ReadOnly": "in", "WriteOnly": "inout", "ReadWrite": "inout"}
"""A T1 output has its own initial data, on which the kernel may rely."""


def convert(data: Keys, path: Path) -> tuple[Keys, Keys]:
    """A spec's keys. Where ProblemSize alone sets the grid, also the `global` that the file states."""
    try:
        return _convert(data["KernelSpecification"], data["ConfigurationSpace"], path)
    except SpecError:
        raise
    except KeyError as problem:
        raise SpecError(f"{path}: {problem} is missing or unknown; see the T1 schema") from None
    except (TypeError, AttributeError, IndexError, ValueError) as problem:
        raise SpecError(f"{path}: does not follow the T1 schema: {problem}") from None


def _convert(kernel: Keys, space: Keys, path: Path) -> tuple[Keys, Keys]:
    if kernel["Language"] != "OpenCL":
        raise SpecError(f"{path}: Language: is {kernel['Language']}; only OpenCL can be tuned")
    folder = path.resolve().parent
    places = [folder / kernel["KernelFile"], folder.parent / kernel["KernelFile"]]
    source = next((place for place in places if place.is_file()), places[0])
    text = read_text(source, f"{path}: KernelFile")
    code = without_comments(whole := Inliner([], str(path)).inline(text, source.parent))
    params = {
        p["Name"]: _values(p["Values"], f"{path}: {p['Name']}.Values")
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

    rank = max("XYZ".index(axis) + 1 for axis in (*kernel["GlobalSize"], *kernel["LocalSize"]))
    in_groups = kernel.get("GlobalSizeType", "OpenCL") != "OpenCL"
    local, stated, divided = [], [], []
    for axis, extent in zip("XYZ"[: max(rank, len(problem))], [*problem, 1, 1, 1], strict=False):
        group, count = (plain(kernel[key].get(axis, 1)) for key in ("LocalSize", "GlobalSize"))
        divisors = map(plain, problem and (kernel.get(f"GridDiv{axis}") or [group]))
        local.append(group)
        stated.append(f"({count}) * ({group})" if in_groups else count)
        divided.append(f"cdiv({extent}, ({')*('.join(divisors)})) * ({group})")

    announced = ["-Dkernel_tuner=1"] * ("kernel_tuner" in code)
    options = [*kernel.get("CompilerOptions", []), *announced]
    firsts = (f'-D{n}="{v[0]}"' for n, v in params.items() if v and not is_declared(n, code))
    inputs = _inputs(kernel, Question(whole, " ".join([*options, *firsts]), ()), code, path)
    args, makers = [], {}
    for at, argument in enumerate(kernel.get("Arguments", [])):
        arg = {"name": argument.get("Name", f"arg{at}")}
        arg["dtype"] = _TYPES.get(argument["Type"], argument["Type"])
        args.append(arg)
        if argument["MemoryType"] == "Scalar":
            arg["value"] = argument["FillValue"]
            continue
        role = _ROLES.get(argument.get("AccessType"), "in" if at in inputs else "inout")
        arg |= {
            "role": "inout" if argument.get("Output") else role,
            "shape": [plain(argument["Size"])],
        }
        if argument["MemoryType"] == "Local":
            arg["role"] = "local"
        elif (fill := argument.get("FillType")) == "Constant":
            arg["fill"] = argument["FillValue"]
        elif fill == "Random":
            arg["range"] = _random_range(argument, arg["dtype"])
        elif fill:
            makers[arg["name"]] = _maker(argument, arg, path)

    by_name = {arg["name"]: arg for arg in args}
    references = kernel.get("ReferenceArguments", [])
    expected = {r["TargetName"]: _maker(r, by_name[r["TargetName"]], path) for r in references}
    unchecked = {arg["name"]: None for arg in args if arg.get("role") == "inout"}
    keys = {
        "source": str(source),
        "kernel": kernel["KernelName"],
        "params": params,
        "constraints": [plain(rule["Expression"]) for rule in space.get("Conditions", [])],
        "options": options,
        "global": divided if problem else stated,
        "local": local,
        "args": args,
        "tolerance": _tolerance(references),
    }
    # `criteria_of` hashes the bytecode of these functions and of the makers, so keep it as it is.
    if makers:
        keys["inputs"] = lambda: {name: make() for name, make in makers.items()}
    if expected:
        keys["reference"] = lambda: unchecked | {name: make() for name, make in expected.items()}
    alone = problem and not any(kernel.get(f"GridDiv{axis}") for axis in "XYZ"[: len(local)])
    return keys, {"global": stated} if alone else {}


def _inputs(kernel: Keys, question: Question, code: str, path: Path) -> list[int]:
    """The arrays that the source plainly only reads, for arguments that do not say so themselves."""
    arrays = (a for a in kernel.get("Arguments", []) if a["MemoryType"] not in ("Scalar", "Local"))
    if all(array.get("AccessType") in _ROLES or array.get("Output") for array in arrays):
        return []
    found = ask(question, f"{path}: KernelFile").kernels.get(kernel["KernelName"])
    if not found or not is_spelled_out(found):
        return []
    return [at for at, p in enumerate(found.parameters) if shown_role(found, p, code) == "in"]


def _random_range(argument: Keys, dtype: str) -> list[float]:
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


def _tolerance(references: list[Keys]) -> dict[str, float]:
    """The strictest threshold given. A limit on the sum of differences holds for each one too."""
    given = [r for r in references if "ValidationThreshold" in r]
    if not given:
        return {}
    strictest = min(given, key=lambda reference: reference["ValidationThreshold"])
    relative = strictest.get("ValidationMethod") == "SideBySideRelativeComparison"
    return {"rtol": 0, "atol": 0, "rtol" if relative else "atol": strictest["ValidationThreshold"]}


def _maker(argument: Keys, arg: Keys, path: Path) -> Callable[[], Any]:
    """A function that gives an argument's data."""
    where = f"{path}: {argument.get('Name')}"
    dtype, lanes = dtypes.parse(arg["dtype"]) or ("uint8", 1)
    count = int(Expr(arg["shape"][0], (), f"{where}.Size")({})) * lanes
    match argument["FillType"]:
        case "Constant":
            value = argument["FillValue"]
            return lambda: np.full(count, value, dtype)
        case "BinaryRaw":
            file = path.resolve().parent / argument["DataSource"]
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

    def number(node: ast.expr, scope: Keys) -> Any:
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
