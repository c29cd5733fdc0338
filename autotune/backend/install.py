"""What to install on this system."""

import os
import platform
import sys
from contextlib import suppress

# For each family of systems: the command, and the package with a CPU runtime.
_FAMILIES = {
    "debian": ("apt install", "pocl-opencl-icd"),
    "fedora": ("dnf install", "pocl"),
    "arch": ("pacman -S", "pocl"),
    "suse": ("zypper install", "pocl"),
    "alpine": ("apk add", "pocl"),
    "termux": ("pkg install", "opencl-vendor-driver"),
    "darwin": ("brew install", "pocl"),
}


def advice(package: str = "") -> str:
    """How to get a package, or by default a runtime for the CPU."""
    names = [sys.platform, "termux" * ("TERMUX_VERSION" in os.environ)]
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        names += f"{release.get('ID')} {release.get('ID_LIKE')}".split()
    for command, runtime in filter(None, map(_FAMILIES.get, names)):
        return f"run: {command} {package or runtime}"
    return f"install your system's package of {package or 'PoCL'}"
