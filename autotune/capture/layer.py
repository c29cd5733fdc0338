"""Building the layer, and the environment that puts it between a program and its drivers."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from autotune import native
from autotune.errors import AutotuneError

_HERE = Path(__file__).parent
_FLAGS = "-std=gnu11 -O2 -shared -fPIC -fvisibility=hidden -Wl,-z,nodelete -pthread -ldl"


def library(preload: bool = False) -> Path:
    """The one for `LD_PRELOAD` also exports OpenCL's own functions."""
    if sys.platform != "linux":
        raise AutotuneError("watching a program works only on Linux")

    def make(path: Path) -> None:
        own = shlex.split(os.environ.get("CC", "cc"))
        if not (compiler := own if own and shutil.which(own[0]) else native.zig()):
            raise AutotuneError(f"the layer needs a C compiler: install gcc, or {native.ZIG_MEND}")
        verb, macros = ["cc"] * (compiler is not own), ["-DPRELOAD"] * preload
        native.run_tool([*compiler, *verb, _HERE / "layer.c", "-o", path, *macros, *_FLAGS.split()])

    name = "libautotune-preload.so" if preload else "libautotune-layer.so"
    target = " ".join([platform.machine(), *platform.libc_ver(), _FLAGS])
    path = native.cached(name, sorted(_HERE.glob("*.[ch]")), target, make)
    if re.search("[: ]" if preload else ":", str(path)):
        mend = "set AUTOTUNE_CACHE to a folder without one"
        raise AutotuneError(f"{path}: a loader would split this at its colon or space; {mend}")
    return path


def _loaders(program: str) -> list[bytes]:
    """The OpenCL libraries that a program is linked to, or else the one that it would open."""
    listing = ""
    if (path := shutil.which(program)) and shutil.which("ldd"):
        listing = subprocess.run(["ldd", path], capture_output=True, errors="replace").stdout
    files = re.findall(r"(?im)^\s*lib(?:OpenCL|\w*mali)\S* => (/.*) \(", listing)
    if not files:
        ask = "import ctypes; ctypes.CDLL('libOpenCL.so.1'); print(open('/proc/self/maps').read())"
        maps = subprocess.run([sys.executable, "-ISc", ask], capture_output=True, errors="replace")
        files = re.findall(r"(?im) (/.*/lib(?:OpenCL|\w*mali)[^/\n]*)$", maps.stdout)
    return [Path(file).read_bytes() for file in set(files)]


def _first(name: str, path: Path) -> dict[str, str]:
    others = (part for part in os.environ.get(name, "").split(":") if part)
    return {name: ":".join(dict.fromkeys([str(path), *others]))}


def _vendors(layer: Path) -> dict[str, str]:
    """The loader's list of drivers with the layer added, for a loader that takes no other."""
    usual = Path(os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors")
    if not (files := sorted(usual.glob("*.icd"))) or usual.is_relative_to(layer.parent.parent):
        return {}

    def make(folder: Path) -> None:
        folder.mkdir()
        for file in files:
            shutil.copyfile(file, folder / file.name)
        (folder / "autotune.icd").write_text(f"{layer}\n")

    return {"OCL_ICD_VENDORS": str(native.cached("vendors", files, str(layer), make))}


def routes(program: str, preload: bool = False) -> dict[str, str]:
    """The variables that make a program load the layer."""
    plain = [text for text in _loaders(program) if b"OPENCL_LAYERS" not in text]
    old = [text for text in plain if b"OCL_ICD_FILENAMES" not in text]
    preload = preload or any(b"OCL_ICD_VENDORS" not in text for text in old)
    layer = library(preload)
    found = _first("OPENCL_LAYERS", layer)
    if preload:
        return found | _first("LD_PRELOAD", layer)
    return found | _first("OCL_ICD_FILENAMES", layer) | (_vendors(layer) if old else {})


def own_caches(folder: Path) -> dict[str, str]:
    """Libraries' caches of binaries hide the source. These get one that we have seen being filled."""
    return {"OPENCV_OPENCL_CACHE_DIR": str(folder / "opencv"), "PYOPENCL_NO_CACHE": "1"}
