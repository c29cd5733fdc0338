"""Tune OpenCL kernels, and run them with the tuned parameters."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from autotune.diagnose.trace import trace as trace
    from autotune.errors import AutotuneError as AutotuneError
    from autotune.errors import NotTunedError as NotTunedError
    from autotune.loading import load as load
    from autotune.runtime.kernel import context as context
    from autotune.runtime.lookup import lookup as lookup
    from autotune.search.sampler import Sampler as Sampler
    from autotune.spec.inline import from_source as from_source
    from autotune.tuning.tune import tune as tune

__version__ = "0.2.0"

# Imported on first use: `--help` needs none of them, and a lookup must not pay for Optuna.
_HOMES = {
    "AutotuneError": "errors",
    "NotTunedError": "errors",
    "Sampler": "search.sampler",
    "context": "runtime.kernel",
    "from_source": "spec.inline",
    "load": "loading",
    "lookup": "runtime.lookup",
    "trace": "diagnose.trace",
    "tune": "tuning.tune",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"autotune.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
