"""How often the front end reads a kernel file as a real driver does.

    python benchmarks/signatures.py --device 'Intel(R) OpenCL' FOLDER... [-DNAME=VALUE] [--first FILE]

Each .cl or .opencl file is built with the given macros, and with `init`'s guesses for those that it
lacks. A file is right if the kernels, their required sizes, and each argument's name, type, address
space, access and const are what the driver reports.
"""

import argparse
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyopencl as cl

import autotune
from autotune.backend.opencl.discover import described
from autotune.errors import SpecError
from autotune.spec import dtypes
from autotune.spec.frontend.facts import Kernel, Question
from autotune.spec.frontend.parse import parse
from autotune.spec.headers import Inliner
from autotune.spec.scaffold.reading import Reader
from autotune.spec.source import joined

INFO = cl.kernel_arg_info
SPACES = {0x119B: "global", 0x119C: "local", 0x119D: "constant", 0x119E: ""}
ACCESS = {0x11A0: "__read_only", 0x11A1: "__write_only", 0x11A2: "__read_write"}


def plain(name: str) -> object:
    name = re.sub(r"\*|^struct |\b(const|__global|__constant|__local) ", "", name).strip()
    return dtypes.parse_c(name) or name


def by_driver(kernel: cl.Kernel, device: cl.Device) -> list[object]:
    found: list[object] = []
    for at in range(kernel.num_args):
        name, kind = (kernel.get_arg_info(at, what) for what in (INFO.NAME, INFO.TYPE_NAME))
        access = ACCESS.get(kernel.get_arg_info(at, INFO.ACCESS_QUALIFIER))
        const = "*" in kind and bool(kernel.get_arg_info(at, INFO.TYPE_QUALIFIER) & 1)
        space = SPACES[kernel.get_arg_info(at, INFO.ADDRESS_QUALIFIER)]
        found.append((name, plain(kind), access or (space, const)))
    size = kernel.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device)
    return [*found, tuple(size) if all(size) else None]


def by_us(kernel: Kernel) -> list[object]:
    found = [
        (p.name, plain(p.type), p.qualifiers if p.image else (p.space, p.const))
        for p in kernel.parameters
    ]
    return [*found, kernel.required_size]


def macros_to_try(source: str, given: dict[str, str]) -> Iterator[dict[str, str]]:
    yield given
    reader = Reader(source, "")
    for name in [*reader.facts(given).kernels, *reader.gates()][:3]:
        with suppress(SpecError):
            yield reader.read(given, name).values


def compare(context: cl.Context, source: str, given: dict[str, str]) -> tuple[int, str] | None:
    """Its kernels, and the first difference. None if it does not build, or has no kernel."""
    device = context.devices[0]
    for values in macros_to_try(source, given):
        options = shlex.join(f"-D{name}={value}" for name, value in values.items())
        for standard in ("", " -cl-std=CL2.0"):
            program = cl._cl._Program(context, source)
            try:
                flags = f"{options}{standard} -cl-kernel-arg-info -cl-opt-disable"
                program._build(flags.encode(), [device])
                theirs = {k.function_name: by_driver(k, device) for k in program.all_kernels()}
            except cl.Error:
                continue
            if theirs:
                facts = parse(
                    Question(source, options + standard, None, (), described(device).extensions)
                )
                ours = {name: by_us(kernel) for name, kernel in facts.kernels.items()}
                wrong = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
                told = [f"{name}: {ours.get(name)} is not {theirs.get(name)}" for name in wrong]
                if facts.errors:
                    print(f"    the front end alone has an error: {facts.errors[0]}")
                return len(theirs), "".join(told[:1])
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--device")
    parser.add_argument("-D", dest="defines", action="append", default=[])
    parser.add_argument(
        "--first", type=Path, action="append", default=[], help="joined before each"
    )
    options = parser.parse_args()
    context = autotune.context(options.device)
    given = {name: value or "1" for name, _, value in (d.partition("=") for d in options.defines)}
    for folder in options.folders:
        files = sorted(path for path in folder.rglob("*") if path.suffix in (".cl", ".opencl"))
        built = right = kernels = 0
        for file in files:
            text = joined([*(first for first in options.first if first != file), file], str(file))
            source = Inliner([folder], str(file)).inline(text, file.parent)
            if result := compare(context, source, given):
                built, right, kernels = built + 1, right + (not result[1]), kernels + result[0]
            if not result or result[1]:
                print(f"  {file.name}: {result[1] if result else 'does not build'}", flush=True)
        print(f"{folder}: {right} right of {built} that build, of {len(files)}; {kernels} kernels")


if __name__ == "__main__":
    main()
