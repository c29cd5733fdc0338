"""What to install on this system."""

import platform
import sys
from collections.abc import Sequence
from contextlib import suppress

# For each family of systems: the command, and the package with a CPU runtime.
_FAMILIES = {
    "debian": ("apt install", "pocl-opencl-icd"),
    "fedora": ("dnf install", "pocl"),
    "arch": ("pacman -S", "pocl"),
    "suse": ("zypper install", "pocl"),
    "alpine": ("apk add", "pocl"),
    "darwin": ("brew install", "pocl"),
}


def advice(package: str = "", systems: Sequence[str] | None = None) -> str:
    """How to get a package, or by default a runtime for the CPU. `systems` names another machine's."""
    if systems is None:
        systems = [sys.platform]
        with suppress(OSError):
            release = platform.freedesktop_os_release()
            systems += f"{release.get('ID')} {release.get('ID_LIKE')}".split()
    for command, runtime in filter(None, map(_FAMILIES.get, systems)):
        return f"run: {command} {package or runtime}"
    return f"install your system's package of {package or 'PoCL'}"
