"""Building the relay for another machine, with no header or library of that machine's."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from autotune import native
from autotune.errors import DeviceError

_SOURCE = Path(__file__).with_name("relay.c")
_COMPILE = "-c", "-O1", "-fPIC", "-ffreestanding", "-nostdinc", "-fno-stack-protector"
_NO_UNWINDING = "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"
# Newer phones have pages of 16 KiB, and some boards of 64.
_LINK = "-pie", "--hash-style=both", "-z", "max-page-size=65536", "-z", "noexecstack", "-z", "now"
_ARM = "aarch64", "armv8l", "armv7l"


class Target(NamedTuple):
    triple: str
    machines: tuple[str, ...]
    """What `uname -m` may say where it runs."""
    loader: str
    word: int
    """The bytes of a pointer."""

    @property
    def android(self) -> bool:
        return "android" in self.triple

    @property
    def libraries(self) -> tuple[str, str]:
        return ("libc.so", "libdl.so") if self.android else ("libc.so.6", "libdl.so.2")


TARGETS = (
    Target("aarch64-linux-android24", ("aarch64",), "/system/bin/linker64", 8),
    Target("armv7a-linux-androideabi24", _ARM, "/system/bin/linker", 4),
    Target("x86_64-linux-android24", ("x86_64",), "/system/bin/linker64", 8),
    Target("aarch64-linux-gnu", ("aarch64",), "/lib/ld-linux-aarch64.so.1", 8),
    Target("armv7a-linux-gnueabihf", _ARM, "/lib/ld-linux-armhf.so.3", 4),
    Target("x86_64-linux-gnu", ("x86_64",), "/lib64/ld-linux-x86-64.so.2", 8),
)


def _ndk_folders() -> list[Path]:
    named = filter(None, map(os.environ.get, ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")))
    sdks = filter(None, map(os.environ.get, ("ANDROID_HOME", "ANDROID_SDK_ROOT")))
    inside = [ndk for sdk in sdks for ndk in sorted(Path(sdk).glob("ndk/*"), reverse=True)]
    ndks = *map(Path, named), *inside
    return [folder for ndk in ndks for folder in ndk.glob("toolchains/llvm/prebuilt/*/bin")]


def _tools(target: Target) -> tuple[list[str], list[str]]:
    """A compiler and a linker."""
    cross = f"--target={target.triple}"
    for folder in (*_ndk_folders(), None):
        clang, lld = (shutil.which(name, path=folder) for name in ("clang", "ld.lld"))
        if clang and lld:
            return [clang, cross], [lld]
    if zig := native.zig():
        return [*zig, "clang", cross], [*zig, "ld.lld"]
    ours = target.triple == f"{platform.machine()}-{sys.platform}-gnu"
    if ours and shutil.which("cc") and shutil.which("ld"):
        return ["cc"], ["ld"]
    raise DeviceError(
        f"the relay for {target.triple} must be built once, and there is no compiler for it; run "
        f"{native.ZIG_MEND}, or install clang and lld, or set ANDROID_NDK_HOME"
    )


def relay_for(target: Target) -> Path:
    def make(output: Path) -> None:
        (compiler, linker), folder = _tools(target), output.parent
        for name, flags in ("relay.o", ()), ("stub.o", ("-DSTUB", "-w")):
            options = *_COMPILE, *_NO_UNWINDING, *flags
            native.run_tool([*compiler, *options, _SOURCE, "-o", folder / name])
        stubs = [folder / name for name in target.libraries]
        for stub in stubs:
            shared = "-shared", "-soname", stub.name
            native.run_tool([*linker, *shared, folder / "stub.o", "-o", stub])
        loader = "-dynamic-linker", target.loader
        native.run_tool([*linker, *_LINK, *loader, folder / "relay.o", *stubs, "-o", output])

    return native.cached("relay", [_SOURCE, Path(__file__)], target.triple, make)
