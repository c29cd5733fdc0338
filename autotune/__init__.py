"""Tune OpenCL kernels, and run them with the tuned parameters."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from autotune.errors import AutotuneError, NotTunedError
    from autotune.report.trace import trace
    from autotune.runtime import context, load, lookup
    from autotune.spec.inline import from_source
    from autotune.tuning import tune

__version__ = "0.2.0"
__all__ = [
    "AutotuneError",
    "NotTunedError",
    "context",
    "from_source",
    "load",
    "lookup",
    "trace",
    "tune",
]

# Imported on first use: `--help` needs none of them, and a lookup must not pay for Optuna.
_HOMES = {
    "AutotuneError": "errors",
    "NotTunedError": "errors",
    "context": "runtime",
    "from_source": "spec.inline",
    "load": "runtime",
    "lookup": "runtime",
    "trace": "report.trace",
    "tune": "tuning",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"autotune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
