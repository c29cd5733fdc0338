"""Where autotune's own files are."""

import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "bundled").is_dir()
BUNDLE = PACKAGE / "bundled" if INSTALLED else PACKAGE.parent
"""The folder that holds kernels/, configs/ and tuning_db/: in the wheel, or the checkout."""


def bundled_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((BUNDLE / "configs").glob("*.yaml"))}


def import_prelude() -> str:
    """Python that lets a new interpreter import what this one can."""
    search = [*(os.path.abspath(folder) for folder in sys.path if folder), str(PACKAGE.parent)]
    return f"import sys; sys.path[:] = {search!a}"


def user_data() -> Path:
    from platformdirs import user_data_path

    return user_data_path("autotune", appauthor=False)


def user_cache() -> Path:
    """The home of what can be made again, such as the trials of earlier runs."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("AUTOTUNE_CACHE") or user_cache_path("autotune", appauthor=False))
