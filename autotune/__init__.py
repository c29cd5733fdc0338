"""Tune OpenCL kernels, and run them with the tuned parameters."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from autotune.diagnose.trace import trace
    from autotune.errors import AutotuneError, NotTunedError
    from autotune.runtime.kernel import context, load
    from autotune.runtime.lookup import lookup
    from autotune.search.sampler import Sampler
    from autotune.spec.inline import from_source
    from autotune.tuning.tune import tune

__version__ = "0.2.0"
__all__ = [
    "AutotuneError",
    "NotTunedError",
    "Sampler",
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
    "Sampler": "search.sampler",
    "context": "runtime.kernel",
    "from_source": "spec.inline",
    "load": "runtime.kernel",
    "lookup": "runtime.lookup",
    "trace": "diagnose.trace",
    "tune": "tuning.tune",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"autotune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
