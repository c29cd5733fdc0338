"""The search: the Optuna study, its sampler, the final, and replay."""

from autotune.errors import SpecError, suggest

# Here, so that the command and `tune` can know them without importing Optuna.
STRATEGIES = ("auto", "exhaustive", "random", "tpe")


def check_strategy(name: str) -> None:
    if name not in STRATEGIES:
        raise SpecError(f"strategy: '{name}' is unknown; {suggest(name, STRATEGIES)}")
