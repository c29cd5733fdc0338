"""What to install on this system."""

import os
import platform
import sys
from contextlib import suppress

# For each family of systems: the command, the package with a CPU runtime, the one with a linker.
_FAMILIES = {
    "debian": ("apt install", "pocl-opencl-icd", "binutils"),
    "fedora": ("dnf install", "pocl", "binutils"),
    "arch": ("pacman -S", "pocl", "binutils"),
    "suse": ("zypper install", "pocl", "binutils"),
    "alpine": ("apk add", "pocl", "binutils"),
    "termux": ("pkg install", "opencl-vendor-driver", "binutils"),
    "darwin": ("brew install", "pocl", "binutils"),
}


def advice(what: str) -> str:
    """How to get a "runtime" or a "linker"."""
    names = [sys.platform, "termux" * ("TERMUX_VERSION" in os.environ)]
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        names += f"{release.get('ID')} {release.get('ID_LIKE')}".split()
    for name in names:
        if name in _FAMILIES:
            command, runtime, linker = _FAMILIES[name]
            return f"run: {command} {runtime if what == 'runtime' else linker}"
    return f"install your system's package of {'PoCL' if what == 'runtime' else 'binutils'}"
