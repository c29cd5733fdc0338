"""The search: the Optuna study, its sampler, and replay. This file needs no Optuna."""

from enum import StrEnum

from autotune.errors import SpecError, suggest

OUT_OF_REACH = "the shared study was out of reach"


class Named(StrEnum):
    AUTO = "auto"
    EXHAUSTIVE = "exhaustive"
    RANDOM = "random"
    TPE = "tpe"


STRATEGIES = tuple(map(str, Named))


class Stop(StrEnum):
    """Why a search ended."""

    INTERRUPTED = "interrupted"
    TIME_LIMIT = "the time limit was reached"
    TRIAL_LIMIT = "the trial limit was reached"
    SETTLED = "more trials were unlikely to pay"
    ALL_TRIED = "every config was tried"
    PARTS_TRIED = "every config of each step was tried"
    SAMPLE_TRIED = "every sampled config was tried"
    NOTHING_NEW = "the sampler had no new config"
    SAME_FAILURES = "the first configs all failed the same way"


def check_strategy(strategy: object) -> None:
    if not isinstance(strategy, str):
        from optuna.samplers import BaseSampler

        if not isinstance(strategy, BaseSampler):
            raise SpecError(f"strategy: is {strategy!r}; give a name or an Optuna sampler object")
    elif strategy not in STRATEGIES:
        raise SpecError(f"strategy: '{strategy}' is unknown; {suggest(strategy, STRATEGIES)}")
