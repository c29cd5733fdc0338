"""A spec, once read and checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import SpecError, suggest
from autotune.model.plan import ARRAYS, BINARY, Role
from autotune.model.trial import Size, Value, key_of, show
from autotune.spec import dtypes
from autotune.spec.expr import Expr
from autotune.spec.function import Function

LOCALS = ("LOCAL_X", "LOCAL_Y", "LOCAL_Z")
BATCH_MODIFIER = "ARM_BATCH_MODIFIER"
MAX_SIZE = 2**53
TIME, ENERGY = OBJECTIVES = "time", "energy"


class Member(NamedTuple):
    """One number in a struct."""

    path: str
    offset: int
    dtype: str


class Arg(NamedTuple):
    name: str
    role: str
    """A `Role`."""
    dtype: str
    """As `dtypes.spell` writes it, a type variable, or a struct of the source."""
    shape: tuple[Expr, ...] = ()
    value: tuple[Expr, ...] = ()
    """A scalar's lanes, or a struct's `members`."""
    image: str = ""
    sampler: tuple[bool, str, str] | None = None
    range: tuple[Expr, ...] = ()
    fill: Expr | None = None
    file: Path | None = None
    normalized: bool = False
    channels: str = ""
    order: str = "c"
    offset: Expr | None = None
    """In elements."""
    same_as: str = ""
    struct: np.dtype[Any] | None = None
    members: tuple[Member, ...] = ()
    written: Any = None
    """A struct's value as the spec nests it, until its layout is known."""

    @property
    def expressions(self) -> list[Expr]:
        return [*self.shape, *self.value, *self.range, *filter(None, [self.fill, self.offset])]

    @property
    def names(self) -> set[str]:
        return {name for part in self.expressions for name in part.names}

    @property
    def may_be_overridden(self) -> bool:
        """Whether a caller may give this scalar, or a member of this struct, another value."""
        free = [not part.names for part in self.value]
        return self.role == Role.SCALAR and (any(free) if self.members else all(free))

    def element_at(self, size: Size) -> tuple[str, int]:
        """Its type and lanes as users know them, with any type variable taken from a complete size."""
        if self.struct is not None:
            return self.dtype, 1
        return dtypes.parse(str(size.get(self.dtype, self.dtype))) or ("uint8", 1)

    def type_at(self, size: Size) -> tuple[str, int]:
        """The numpy type and lanes that hold an element in memory. A 3-vector takes the room of 4."""
        if self.struct is not None:
            return "uint8", self.struct.itemsize
        name, lanes = dtypes.stored(*self.element_at(size))
        return name, lanes + (lanes == 3)


class Loop(NamedTuple):
    number: int
    """Steps in a row that have a loop of one number take turns within it."""
    counter: str
    count: Expr


class Stage(NamedTuple):
    """One of a spec's steps."""

    kernel: str
    args: tuple[str, ...]
    global_size: tuple[Expr, ...]
    local_size: tuple[Expr, ...] | None
    """None when the local size is searched, under the names in `locals`."""
    pad: bool
    global_offset: tuple[Expr, ...]
    locals: tuple[str, ...]
    when: Expr | None
    loops: tuple[Loop, ...]
    """The outermost first."""
    name: str
    own: tuple[Arg, ...] = ()
    """Its arguments that follow its counters or its local size. They are not among the spec's."""

    @property
    def expressions(self) -> list[Expr]:
        parts = [*self.global_size, *(self.local_size or ()), *self.global_offset]
        parts += [*filter(None, [self.when]), *(loop.count for loop in self.loops)]
        return parts + [part for arg in self.own for part in arg.expressions]


class Range(NamedTuple):
    """The sizes from one to another, both included. They differ only in their numbers."""

    low: Size
    high: Size

    @property
    def ends(self) -> dict[str, tuple[int, int]]:
        """Of the numbers that vary."""
        pairs = ((name, low, self.high[name]) for name, low in self.low.items())
        return {name: (int(low), int(high)) for name, low, high in pairs if low != high}

    @property
    def typed(self) -> Size:
        """As people type it."""
        return self.high | {name: f"{low}..{high}" for name, (low, high) in self.ends.items()}


class Spec(NamedTuple):
    name: str
    where: str
    """What error messages call it."""
    path: Path | None
    source: str
    """With its headers in place."""
    ranges: tuple[Range, ...]
    """What it lists to be tuned. A plain size is a range of one."""
    sizes: tuple[Size, ...]
    """The upper end of each."""
    types: dict[str, tuple[str, ...]]
    params: dict[str, tuple[Value, ...]]
    build_params: tuple[str, ...]
    """The params that reach the compiler, so that another value costs a build."""
    constraints: tuple[Expr, ...]
    steps: tuple[Stage, ...]
    nonuniform: bool
    args: tuple[Arg, ...]
    defines: dict[str, Expr]
    options: tuple[str, ...]
    reference: Function | None
    """Without one, the default config's output stands in."""
    inputs: Function | None
    finish: Function | None
    tolerance: dict[str, float]
    flops: Expr | None
    bytes_moved: Expr | None
    hints: dict[str, str]
    recorded: bool
    """Whether the inputs and the reference hold only for its own sizes and scalars."""
    flags: frozenset[str] = frozenset()
    """The params whose values are compiler flags rather than values of a macro."""
    variables: frozenset[str] = frozenset()
    """The params that the source has a variable for, so that a macro would break it."""
    include_dirs: tuple[Path, ...] = ()
    """Where the headers were found, for people who build the original file."""
    version: str = ""
    """A hash of the source, options and launch rules."""
    earlier: tuple[str, ...] = ()
    """Other hashes under which stored entries for this spec may be, with the same meaning."""
    missing_headers: tuple[str, ...] = ()
    """The includes that were not found, even in code that no build reads. With any, `version` may
    differ from what it is where they are found."""
    examples: frozenset[str] = frozenset()
    """The arrays from `inputs` that are only examples, and so are tried with wider data too."""
    objective: str = TIME
    """What its entries are to be the best in. A caller chooses it, not the file."""

    def aiming_at(self, objective: str) -> "Spec":
        if objective not in OBJECTIVES:
            raise SpecError(
                f"objective: '{objective}' is unknown; {suggest(objective, OBJECTIVES)}"
            )
        return self._replace(objective=objective)

    @property
    def folder(self) -> Path | None:
        return self.path and self.path.parent

    @property
    def kernel(self) -> str:
        return self.steps[0].kernel

    @property
    def is_binary(self) -> bool:
        return self.source.startswith(BINARY)

    @property
    def groups(self) -> list[tuple[str, ...]]:
        """The names of each local size that is searched. Steps may share one, or a part of it."""
        longest = sorted((stage.locals for stage in self.steps if stage.locals), key=len)
        by_first = {names[0]: names for names in longest}
        return list(
            dict.fromkeys(by_first[stage.locals[0]] for stage in self.steps if stage.locals)
        )

    @property
    def locals(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    @property
    def expressions(self) -> list[Expr]:
        """Those of the launches and their arguments."""
        parts = [part for stage in self.steps for part in stage.expressions]
        return parts + [part for arg in self.args for part in arg.expressions]

    def args_of(self, stage: Stage) -> list[Arg]:
        args = {arg.name: arg for arg in (*self.args, *stage.own)}
        return [args[name] for name in stage.args]

    @property
    def arrays(self) -> tuple[Arg, ...]:
        return tuple(arg for arg in self.args if arg.role in ARRAYS)

    @property
    def buffers(self) -> tuple[Arg, ...]:
        """The arrays and the scratch."""
        return tuple(arg for arg in self.args if arg.role in (*ARRAYS, Role.SCRATCH))

    @property
    def size_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.sizes[0] if name not in self.types)

    @property
    def compiled_sizes(self) -> set[str]:
        """The sizes that are defines as they stand, so that a larger value is a larger kernel."""
        return {define.text for define in self.defines.values()} & {*self.size_names}

    def size(self, given: Mapping[str, Any], where: str = "size") -> Size:
        """A size in its one spelling. What is left out comes from the spec's first size."""
        return make_size(given, self.sizes[0], self.types, f"{self.where}: {where}")

    def sizes_from(self, given: Sequence[Mapping[str, Any]]) -> list[Size]:
        """The given sizes, or else the spec's own."""
        return list({key_of(size): size for size in map(self.size, given or self.sizes)}.values())

    def ranges_from(self, given: Sequence[Mapping[str, Any]]) -> Sequence[Range]:
        """The same, with ranges among them."""
        where, first = f"{self.where}: size", self.ranges[0]
        whole = [{n: first.typed[n] for n in first.ends} | dict(size) for size in given]
        return make_ranges(whole, self.sizes[0], self.types, where) if given else self.ranges

    def typed(self, size: Size) -> Size:
        """The size with every type variable, the default ones too."""
        return {name: values[0] for name, values in self.types.items()} | size

    def types_at(self, size: Size) -> str:
        """The arrays' types, as the database keys them."""
        typed = self.typed(size)
        return ",".join(dict.fromkeys(dtypes.spell(*a.element_at(typed)) for a in self.arrays))


def make_ranges(
    given: Sequence[Mapping[str, Any]],
    first: Size,
    types: Mapping[str, tuple[str, ...]],
    where: str,
) -> tuple[Range, ...]:
    """Each once. A number's range is written as 1..4096, or is Python's `range`."""

    def ends(value: Any) -> Sequence[Any]:
        if isinstance(value, range) and value.step == 1:
            return value.start, value.stop - 1
        parts = value.split("..") if isinstance(value, str) else [value]
        if parts[2:] or (parts[1:] and (parts[1][:1] == "." or not all(map(str.strip, parts)))):
            raise SpecError(f"{where}: '{value}' is no range; give both ends, as in 1..4096")
        return parts

    found = {}
    for size in given:
        sides = ({name: ends(value)[at] for name, value in size.items()} for at in (0, -1))
        each = Range(*(make_size(side, first, types, where) for side in sides))
        for name in {*each.low, *each.high} & {*types}:
            if each.low.get(name) != each.high.get(name):
                raise SpecError(
                    f"{where}: {name} is a type, and has no range; give a size for each"
                )
        for name, (low, high) in each.ends.items():
            if low > high:
                raise SpecError(f"{where}: {name} runs from {low} down to {high}; swap the ends")
        found[key_of(each.typed)] = each
    return tuple(found.values())


def make_size(
    given: Mapping[str, Any], first: Size, types: Mapping[str, tuple[str, ...]], where: str
) -> Size:
    names = [name for name in first if name not in types]
    for name in given:
        if name not in names and name not in types:
            raise SpecError(f"{where}: unknown name '{name}'; {suggest(name, [*names, *types])}")
    size: Size = {}
    for name in names:
        value = given.get(name, first[name])
        if isinstance(value, str):
            if ".." in value:
                raise SpecError(f"{where}: {name}: only tuning takes a range; give one number")
            value = Expr(value, (), f"{where}: {name}")({})
        whole = hasattr(value, "__float__") and not isinstance(value, bool) and value % 1 == 0
        if not whole or not 0 <= value <= MAX_SIZE:
            raise SpecError(f"{where}: {show(given)}: {name} must be a whole number, 0 to 2^53")
        size[name] = int(value)
    for name, choices in types.items():
        parsed = dtypes.parse(str(given.get(name, choices[0])))
        if not parsed or (choice := dtypes.spell(*parsed)) not in choices:
            raise SpecError(f"{where}: {name} must be one of {', '.join(choices)}")
        if choice != choices[0]:
            size[name] = choice
    return size
