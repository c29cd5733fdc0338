"""The only code that calls pyopencl on behalf of the tuner."""

import os
from contextlib import suppress


def _find_a_cache() -> None:
    """Where it cannot write its cache, PoCL lists no device, and pyopencl makes no kernel."""
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    while not os.path.exists(folder := os.path.abspath(folder)):
        folder = os.path.dirname(folder)
    if not os.access(f"{folder}/.", os.W_OK):
        import tempfile

        private = f"{tempfile.gettempdir()}/autotune-cache-{os.getuid()}"
        with suppress(FileExistsError):
            os.mkdir(private, 0o700)
        # It holds code that will run, so nobody else may have made it, or be able to write to it.
        safe = ((found := os.lstat(private)).st_uid, found.st_mode & 0o077) == (os.getuid(), 0)
        os.environ["XDG_CACHE_HOME"] = private if safe else tempfile.mkdtemp()


if hasattr(os, "getuid"):
    with suppress(OSError):
        _find_a_cache()
