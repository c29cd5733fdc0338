"""A spec, once read and checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import SpecError, suggest
from autotune.model.plan import ARRAYS, Role
from autotune.model.trial import Size, Value, key_of, show
from autotune.spec import dtypes
from autotune.spec.expr import Expr
from autotune.spec.function import Function

LOCALS = ("LOCAL_X", "LOCAL_Y", "LOCAL_Z")
BATCH_MODIFIER = "ARM_BATCH_MODIFIER"
MAX_SIZE = 2**53


class Arg(NamedTuple):
    name: str
    role: str
    """in, out, inout, local, scalar or sampler."""
    dtype: str
    """As `dtypes.spell` writes it, or a type variable."""
    shape: tuple[Expr, ...] = ()
    value: tuple[Expr, ...] = ()
    image: bool = False
    sampler: tuple[bool, str, str] | None = None
    range: tuple[Expr, ...] = ()
    fill: Expr | None = None
    file: Path | None = None

    @property
    def may_be_overridden(self) -> bool:
        """Whether it is a scalar to which a caller may give another value."""
        return self.role == Role.SCALAR and not any(part.names for part in self.value)

    def type_at(self, size: Size) -> tuple[str, int]:
        """Its numpy type and lanes, with any type variable taken from a complete size."""
        return dtypes.parse(str(size.get(self.dtype, self.dtype))) or ("uint8", 1)


class Spec(NamedTuple):
    name: str
    where: str
    """What error messages call it."""
    path: Path | None
    kernel: str
    source: str
    """With its headers in place."""
    sizes: tuple[Size, ...]
    types: dict[str, tuple[str, ...]]
    params: dict[str, tuple[Value, ...]]
    build_params: tuple[str, ...]
    """The params that reach the compiler, so that another value costs a build."""
    constraints: tuple[Expr, ...]
    global_size: tuple[Expr, ...]
    local_size: tuple[Expr, ...] | None
    """None when the local size is searched as LOCAL_X, LOCAL_Y and LOCAL_Z."""
    pad: bool
    nonuniform: bool
    args: tuple[Arg, ...]
    defines: dict[str, Expr]
    options: tuple[str, ...]
    reference: Function | None
    """None only for a T1 file without one: the default config's output then stands in."""
    inputs: Function | None
    finish: Function | None
    tolerance: dict[str, float]
    flops: Expr | None
    bytes_moved: Expr | None
    hints: dict[str, str]
    flags: frozenset[str] = frozenset()
    """The params whose values are compiler flags rather than values of a macro."""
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

    @property
    def folder(self) -> Path | None:
        return self.path and self.path.parent

    @property
    def locals(self) -> tuple[str, ...]:
        """The names under which the local size is searched."""
        return () if self.local_size else LOCALS[: len(self.global_size)]

    @property
    def arrays(self) -> tuple[Arg, ...]:
        return tuple(arg for arg in self.args if arg.role in ARRAYS)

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

    def typed(self, size: Size) -> Size:
        """The size with every type variable, the default ones too."""
        return {name: values[0] for name, values in self.types.items()} | size

    def types_at(self, size: Size) -> str:
        """The arrays' types, as the database keys them."""
        typed = self.typed(size)
        return ",".join(dict.fromkeys(dtypes.spell(*arg.type_at(typed)) for arg in self.arrays))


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
