"""The parts of a pipeline's space that have nothing to do with each other."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from autotune.model.trial import Config, Size
from autotune.spec.planner import BATCHING, Planner
from autotune.spec.space import Space, make_space


class Part(NamedTuple):
    stages: tuple[int, ...]
    """The places of the steps whose time its params decide."""
    space: Space


def whole(planner: Planner, size: Size, seed: int) -> Part:
    return Part(tuple(range(len(planner.spec.steps))), make_space(planner, size, seed))


def split(
    planner: Planner, size: Size, default: Config, macros: Mapping[str, Collection[str]], seed: int
) -> list[Part]:
    """`macros` has the names that can change each kernel's code."""
    spec, names = planner.spec, {*planner.names}
    ties: list[set[int | str]] = [{*rule.names & names} for _, rule in planner.rules]
    ties += [{*group} for group in planner.groups]
    for at, stage in enumerate(spec.steps):
        used = {*stage.locals, *spec.flags, *BATCHING, *macros[stage.kernel]}
        parts = [
            *stage.expressions,
            *(part for arg in spec.args_of(stage) for part in arg.expressions),
        ]
        parts += [define for name, define in spec.defines.items() if name in used]
        ties.append({at, *names & used.union(*(part.names for part in parts))})
    groups: list[set[int | str]] = []
    for tie in filter(None, ties):
        met = [group for group in groups if group & tie]
        groups = [group for group in groups if group not in met] + [tie.union(*met)]
    searched = [group for group in groups if group & names]
    places = [tuple(sorted(at for at in group if isinstance(at, int))) for group in searched]
    # A param that no step is seen to use may change any of them.
    if len(searched) < 2 or not all(places) or names.difference(*searched):
        return [whole(planner, size, seed)]
    held = ({n: value for n, value in default.items() if n not in group} for group in searched)
    spaces = (make_space(planner, size, seed, others) for others in held)
    return sorted(map(Part, places, spaces), key=lambda part: part.stages)
