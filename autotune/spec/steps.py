"""A spec's `steps`: flattened, and each given a local size of its own."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from autotune.errors import suggest
from autotune.model.plan import Role
from autotune.spec import fields
from autotune.spec.expr import Expr
from autotune.spec.fields import Place
from autotune.spec.keys import GROUP_KEYS, STEP_KEYS
from autotune.spec.model import LOCALS, Arg, Loop, Spec, Stage

MAX_STEPS = 256


class Draft(NamedTuple):
    """A step whose expressions are yet to be read."""

    keys: Mapping[str, Any]
    place: Place
    loops: tuple[tuple[int, str, Any], ...] = ()
    """Each a number, a counter and a count, the outermost first."""
    conditions: tuple[Any, ...] = ()
    prefix: str = ""

    @property
    def rank(self) -> int:
        return len(fields.listed(self.keys["global"]))

    @property
    def locals(self) -> tuple[str, ...]:
        searched = LOCALS[: self.rank] if self.keys.get("local") is None else ()
        return tuple(self.prefix + name for name in searched)


def drafts_of(data: Mapping[str, Any], place: Place) -> list[Draft]:
    """A spec without `steps` is one step that takes every argument."""
    single = {key: data[key] for key in STEP_KEYS.keys() - {"args"} if data.get(key) is not None}
    if data.get("steps") is None:
        fields.mapping(single, place, STEP_KEYS, ["kernel", "global"])
        drafts = [Draft(single, place._replace(joint=": "))]
    elif single:
        raise place.error(f"{min(single)}: belongs in a step, as there are 'steps'; move it there")
    else:
        drafts = list(_flattened(data["steps"], Draft({}, place.at("steps", ": ")), [0]))
    if len(drafts) > MAX_STEPS:
        raise place.error(f"steps: there are more than {MAX_STEPS}; use 'repeat'")
    seen, named = Counter[str](), []
    for draft in drafts:
        _check_ranks(draft)
        key = "name" if "name" in draft.keys else "kernel"
        seen[name := fields.identifier.read(draft.keys[key], draft.place.at(key))] += 1
        prefix = f"{name}_{seen[name]}_" if seen[name] > 1 else f"{name}_"
        named.append(draft._replace(prefix=prefix if drafts[1:] else ""))
    return named


def _flattened(items: Any, outer: Draft, numbers: list[int]) -> Iterator[Draft]:
    if not (items := fields.listed(items)):
        raise outer.place.error("list at least one")
    for at, item in enumerate(items):
        place, group = outer.place.at(f"[{at}]", ""), "steps" in fields.mapping(item, outer.place)
        needed = ["steps"] if group else ["kernel", "args", "global"]
        keys = fields.mapping(item, place, GROUP_KEYS if group else STEP_KEYS, needed)
        counts = keys.get("repeat", {})
        loops = outer.loops
        for counter, count in (counts if isinstance(counts, Mapping) else {"": counts}).items():
            numbers[0] += 1
            name = fields.identifier.read(counter, place.at("repeat")) if counter else ""
            loops += ((numbers[0], name or f"_round{numbers[0]}", count),)
        conditions = outer.conditions + ((keys["when"],) if "when" in keys else ())
        draft = Draft(keys, place, loops, conditions)
        inner = draft._replace(place=place.at("steps"))
        yield from _flattened(keys["steps"], inner, numbers) if group else [draft]


def _check_ranks(draft: Draft) -> None:
    if not 1 <= (rank := draft.rank) <= 3:
        raise draft.place.at("global").error("give one to three expressions")
    for key in ("local", "global_offset"):
        if draft.keys.get(key) is not None and len(fields.listed(draft.keys[key])) != rank:
            raise draft.place.at(key).error(f"give {rank} expression(s), one for each of global's")


def counters_of(drafts: Collection[Draft]) -> list[str]:
    return list(dict.fromkeys(counter for draft in drafts for _, counter, _ in draft.loops))


def stage_of(draft: Draft, names: Collection[str], args: Collection[Arg]) -> Stage:
    """`names` are those that every expression of the spec may use."""
    place, loops = draft.place._replace(names=[*names]), []
    for number, counter, count in draft.loops:
        if counter in place.names:
            raise place.at("repeat").error(f"'{counter}' names something else too; rename it")
        loops.append(Loop(number, counter, fields.expression.read(count, place.at("repeat"))))
        if not loops[-1].count.names and loops[-1].count({}) < 0:
            raise place.at("repeat").error("is negative; give a count of 0 or more")
        place = place._replace(names=[*place.names, counter])

    def read(key: str) -> Any:
        return STEP_KEYS[key].read(draft.keys.get(key), place.at(key))

    known = [arg.name for arg in args]
    for name in (passed := read("args") if "args" in draft.keys else tuple(known)):
        if name not in known:
            raise place.at("args").error(f"'{name}' is not among the args; {suggest(name, known)}")
    tests = [fields.expression.read(test, place.at("when")) for test in draft.conditions]
    joined = " and ".join(f"({test.python})" for test in tests)
    when = Expr(joined, place.names, place.at("when").where) if tests else None
    launch = read("global"), read("local") or None, read("pad"), read("global_offset")
    name = draft.prefix[:-1] or read("kernel")
    return Stage(read("kernel"), passed, *launch, draft.locals, when, tuple(loops), name)


def _renamed(part: Expr, names: Mapping[str, str]) -> Expr:
    if part.names.isdisjoint(names):
        return part
    text = re.sub(r"'[^']*'|\w+", lambda word: names.get(word[0], word[0]), part.python)
    return Expr(text, re.findall(r"\w+", text), part.where, derived=True)


def _all_renamed(parts: Any, names: Mapping[str, str]) -> Any:
    return parts and tuple(_renamed(part, names) for part in parts)


def with_own_locals(spec: Spec, counters: Collection[str], in_source: bool) -> Spec:
    """In a pipeline, a plain LOCAL_X is that of whichever step uses it.

    Where one value must serve the whole build or a buffer, the steps share their local size.
    """
    if not (spec.steps[1:] or counters):
        return spec
    whole = [*spec.defines.values(), *filter(None, [spec.flops, spec.bytes_moved])]
    whole += [part for arg in spec.args if arg.role != Role.LOCAL for part in arg.shape]
    whole += [part for stage in spec.steps for part in stage.local_size or ()]
    shared = in_source or not spec.steps[1:] or any(part.names & {*LOCALS} for part in whole)
    varying = {*counters, *(() if shared else LOCALS)}
    args = {arg.name: arg for arg in spec.args}
    own = {a.name for a in spec.args if a.role in (Role.LOCAL, Role.SCALAR) and a.names & varying}
    for part in (part for arg in spec.args if arg.name not in own for part in arg.expressions):
        if counted := part.names & {*counters}:
            raise Place(part.where).error(
                f"only a scalar or a local array can use '{min(counted)}'"
            )
    params = {name: values for name, values in spec.params.items() if name not in varying}
    constraints, stages = [rule for rule in spec.constraints if not rule.names & varying], []
    for stage in spec.steps:
        if shared:
            stage = stage._replace(locals=LOCALS[: len(stage.locals)])
        spelled = stage.locals or [f"({part.python})" for part in stage.local_size or ()]
        names = {} if shared else dict(zip(LOCALS, spelled, strict=False))
        mine = [args[name] for name in dict.fromkeys(stage.args) if name in own]
        mine = [a._replace(shape=_all_renamed(a.shape, names)) for a in mine]
        stage = stage._replace(
            global_size=_all_renamed(stage.global_size, names),
            global_offset=_all_renamed(stage.global_offset, names),
            when=stage.when and _renamed(stage.when, names),
            own=tuple(a._replace(value=_all_renamed(a.value, names)) for a in mine),
        )
        for part in stage.expressions:
            if lacking := part.names & varying - {loop.counter for loop in stage.loops}:
                raise Place(part.where).error(f"the step {stage.kernel} has no '{min(lacking)}'")
        stages.append(stage)
        for plain, name in zip(LOCALS, () if shared else stage.locals, strict=False):
            params = ({name: spec.params[plain]} if plain in spec.params else {}) | params
        applicable = (r for r in spec.constraints if r.names & varying and stage.locals)
        constraints += [_renamed(r, names) for r in applicable if r.names & varying <= names.keys()]
    return spec._replace(
        steps=tuple(stages),
        params=params,
        constraints=tuple(constraints),
        args=tuple(arg for arg in spec.args if arg.name not in own),
    )
