"""Building the layer, and the environment that puts it between a program and its drivers."""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autotune import native
from autotune.errors import AutotuneError

_HERE = Path(__file__).parent
_FLAGS = "-std=gnu11 -O2 -shared -fPIC -fvisibility=hidden -Wl,-z,nodelete -pthread -ldl"
_FILE, _NAMES = "libautotune-layer.so", ("libOpenCL.so.1", "libOpenCL.so")
_OPENCL = r"lib(?:OpenCL|\w*[Mm]ali)"
_VARIABLES = "OPENCL_LAYERS", "LD_LIBRARY_PATH", "LD_PRELOAD"


def _compile(*words: str | Path) -> None:
    own = shlex.split(os.environ.get("CC", "cc"))
    if own and shutil.which(own[0]):
        native.run_tool([*own, *words])
    elif native.zig():
        native.run_tool([*native.zig(), "cc", *words])
    else:
        raise AutotuneError(f"the layer needs a C compiler: install gcc, or {native.ZIG_MEND}")


def _in_place_of(real: Path, scratch: Path) -> list[str | Path]:
    """The options for a library that has the name, the versions and the functions of another."""
    known = {*re.findall(rb"(?<=\0)(?:OPENCL_\d\.\d|cl[A-Z]\w+)(?=\0)", real.read_bytes())}
    ours = re.findall(rb"X\(\d+, \w+, (\w+)", (_HERE / "opencl.h").read_bytes())
    lacking = b"".join(name + b";" for name in ours if name not in known)
    versions = sorted(name for name in known if name.startswith(b"OPENCL")) or [b""]
    bodies = [b"local:" + lacking if lacking else b"", *[b""] * len(versions)]
    nodes = (b"%s {%s};" % pair for pair in zip(versions, bodies, strict=False))
    (script := scratch / "versions").write_bytes(b"\n".join(nodes))
    (scratch / "real.h").write_text(f"#define REAL_LIBRARY {json.dumps(str(real))}\n")
    # Linked to the library itself, ours would depend on its name, which is ours too.
    (scratch / "stub.c").write_text("int stub;")
    named = "-Xlinker", "-soname", "-Xlinker"
    _compile(
        scratch / "stub.c", "-shared", "-fPIC", "-o", stub := scratch / "stub.so", *named, real
    )
    linking = (
        "-Wl,--no-as-needed",
        stub,
        *named,
        _NAMES[0],
        "-Xlinker",
        f"--version-script={script}",
    )
    return ["-include", scratch / "real.h", *linking]


def library(real: Path | None = None, names: Sequence[str] = ()) -> Path:
    """A plain layer, or one that also stands in for `real`, with links of these names beside it."""

    def make(file: Path) -> None:
        more = _in_place_of(real, file.parent) if real else []
        _compile(_HERE / "layer.c", "-o", file, *more, *_FLAGS.split())

    target = platform.machine(), platform.libc_ver(), _FLAGS, real, real and real.stat().st_mtime
    path = native.cached(_FILE, sorted(_HERE.glob("*.[ch]")), repr((*target, *names)), make)
    for name in names:
        with suppress(FileExistsError):
            path.with_name(name).symlink_to(_FILE)
    if re.search("[:; ]" if real else ":", str(path)):
        mend = "set AUTOTUNE_CACHE to a folder without one"
        raise AutotuneError(f"{path}: a loader would split this at its colon or space; {mend}")
    return path


def _linked_to(program: str) -> list[str]:
    if not ((path := shutil.which(program)) and shutil.which("ldd")):
        return []
    listing = subprocess.run(["ldd", path], capture_output=True, errors="replace").stdout
    return re.findall(rf"(?m)^\s*{_OPENCL}\S* => (/.*) \(", listing)


def _opened_as(name: str) -> Path | None:
    """The library that a program gets by this name. With CUDA installed, each may give another."""
    ask = f"import ctypes; ctypes.CDLL({name!r}); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-ISc", ask], capture_output=True, errors="replace")
    return next(map(Path, re.findall(rf"(?m) (/.*/{_OPENCL}[^/\n]*)$", maps.stdout)), None)


def _first(name: str, path: Path) -> dict[str, str]:
    return {name: ":".join(filter(None, [str(path), os.environ.get(name)]))}


def routes(program: str, preload: bool = False) -> dict[str, str]:
    """The variables that make a program load the layer."""
    if sys.platform != "linux":
        raise AutotuneError("watching a program works only on Linux")
    if _FILE in os.environ.get("OPENCL_LAYERS", ""):  # within another of our commands
        return {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    linked = [Path(file).resolve() for file in _linked_to(program)]
    named = {name: _opened_as(name) for name in _NAMES}
    used = filter(None, linked or named.values())
    real = next((f for f in used if preload or b"OPENCL_LAYERS" not in f.read_bytes()), None)
    if not real:
        return _first("OPENCL_LAYERS", library())
    layer = library(real, [name for name, file in named.items() if file == real])
    found = _first("OPENCL_LAYERS", layer) | _first("LD_LIBRARY_PATH", layer.parent)
    return found | (_first("LD_PRELOAD", layer) if linked or preload else {})


def own_caches(folder: Path) -> dict[str, str]:
    """Libraries' caches of binaries hide the source. These use none, or one that we saw filled."""
    without = dict.fromkeys(("PYOPENCL_NO_CACHE", "CLESPERANTO_NO_CACHE"), "1")
    return {"OPENCV_OPENCL_CACHE_DIR": str(folder / "opencv")} | without
