"""The sizes, the global size and the local size of a first spec."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from autotune.spec.frontend.facts import IMAGE, VALUE, Kernel
from autotune.spec.scaffold.indexing import Axis, spread_of
from autotune.spec.scaffold.reading import GROUP_MACRO
from autotune.spec.scaffold.shapes import shapes_of

_BY_AXIS = (
    r"(\w*_)?(w|nx|width|cols|columns)|\w*(Width|Cols)|ne\d?0|\w*dim_?[0x]|\w*size_?x",
    r"(\w*_)?(h|ny|height|rows)|\w*(Height|Rows)|ne\d?1|\w*dim_?[1y]|\w*size_?y",
    r"(\w*_)?(d|nz|depth)|ne\d?2|\w*dim_?[2z]|\w*size_?z",
    r"ne\d?3",
)
_LENGTH = re.compile(r"(?i)(k?size_?)?[mnk]|dim|(n|num)_?[a-z_]+s|\w*(size|len|length|count)")
_SMALL = re.compile(r"(?i)\w*(kernel|filter|window|radius|pad|block|group|tile|batch|ksize$)\w*")
_LANES = re.compile(r"(?i)(vec|vector|warp|wave|simd)_?(width|size|len|length)")
STRIDE = re.compile(r"(?i)\w*(stride|step|pitch)\w*|nb\d\d?|ld[a-z]?|\w+_ld")
OFFSET = re.compile(r"(?i)\w*(offs|_off$)\w*|off\w?|\w*ofs\w*")
GROUP_PARAM = "GROUP"
Params = Mapping[str, Mapping[str, Kernel]]


class Launch(NamedTuple):
    sizes: dict[str, int]
    dims: list[str]
    """The data's axes as sizes, the one along which it lies first."""
    global_size: list[str]
    local_size: list[str]
    covers: list[str]
    pad: bool
    sure: bool
    """False if the code needs some local size that it does not show."""
    shapes: dict[str, list[str]]
    """Of the arrays whose subscripts show them."""
    rows: dict[str, str]
    """The size that a stride steps over, where they show that."""

    def length(self, name: str) -> str | None:
        """The size that an argument or a macro stands for, by its name."""
        if name in self.sizes:
            return name
        if name in self.rows or _LANES.fullmatch(name):
            return self.rows.get(name)
        axis = _axis_named(name)
        if axis is not None and not _SMALL.fullmatch(name) and not STRIDE.fullmatch(name):
            return (*self.dims, "1", "1", "1")[axis]
        return self.dims[0] if _is_length(name) else None


def _axis_named(name: str) -> int | None:
    named = (
        at
        for at, form in enumerate(_BY_AXIS)
        for n in (name, name.lower())
        if re.fullmatch(form, n)
    )
    return next(named, None)


def _is_length(name: str) -> bool:
    named = _axis_named(name) is not None or _LENGTH.fullmatch(name)
    return bool(named) and not any(form.fullmatch(name) for form in (_SMALL, STRIDE, OFFSET))


def _integers(kernel: Kernel, *but: re.Pattern[str]) -> list[str]:
    whole = (p.name for p in kernel.parameters if p.kind == VALUE and "int" in str(p.layout)[:4])
    return [name for name in whole if not any(form.fullmatch(name) for form in but)]


def _fitted(value: float, varied: Mapping[str, list[tuple[float, float]]]) -> str:
    """As a product of params. Each has its values, the first first, with the number at each."""
    above, below = list[str](), list[str]()
    for name, ((first, _), *others) in varied.items():
        for power, side in ((1, above), (-1, below)):
            if (
                first
                and others
                and all(v and math.isclose(n, value * (v / first) ** power) for v, n in others)
            ):
                side.append(name)
                break
    rest = (
        value
        / math.prod(varied[n][0][0] for n in above)
        * math.prod(varied[n][0][0] for n in below)
    )
    factors = [f"{rest:g}"] * (rest != 1 or not above) + above
    return " / ".join([" * ".join(factors), *below])


def _grouped(text: str) -> str:
    return f"({text})" if " " in text else text


def launch_of(kernel: Kernel, params: Params, macros: Mapping[str, str]) -> Launch:
    """`macros` are those that have a fixed value."""
    integers = _integers(kernel, OFFSET, STRIDE, _LANES)
    axes, shared = spread_of(kernel, integers)
    spreads = {
        name: [(float(value), spread_of(other, integers).axes) for value, other in builds.items()]
        for name, builds in params.items()
    }

    def fitted(at: int, part: Callable[[Axis], float]) -> str:
        varied = {n: [(v, part(a[at])) for v, a in some if a[at:]] for n, some in spreads.items()}
        return _fitted(part(axes[at]), varied)

    strides = [*filter(STRIDE.fullmatch, _integers(kernel))]
    shapes, rows = shapes_of(kernel, [n for n in integers if not _SMALL.fullmatch(n)], strides)
    # An id without a guard runs along the row that it indexes.
    along = {row: name for name, row in rows.items() if name in integers}
    for at, axis in enumerate(axes):
        row = along.get(f"get_global_id{at}")
        if row and axis == Axis() and row not in (other.bound for other in axes):
            axes[at] = axis._replace(bound=row)
    dims = _dims(kernel, axes, shared, integers)
    plain = (at for at, axis in enumerate(axes) if axis.covers == 1 and not axis.by_group)
    known = {f"get_global_id{at}": dims[at] for at in plain if not shared}
    shapes = {name: [known.get(n, n) for n in shape] for name, shape in shapes.items()}
    sizes = [*dims, *(n for shape in shapes.values() if shape[1:] for n in shape if n in integers)]
    shapes = {name: shape for name, shape in shapes.items() if {*shape} <= {*sizes}}
    rows = {
        n: size
        for n, row in rows.items()
        if n in strides and (size := known.get(row, row)) in sizes
    }
    covers = [fitted(at, lambda axis: axis.covers) for at in range(len(axes))]
    local = [
        fitted(at, lambda axis: axis.local) if axis.local else "" for at, axis in enumerate(axes)
    ]
    named = sorted(filter(GROUP_MACRO.fullmatch, {**params, **macros}.keys() & kernel.macros))
    if kernel.sees_group and not kernel.required_size and len(named) in (1, len(axes)):
        spelled = [name if name in params else macros[name] for name in named]
        local = [own or other for own, other in zip(local, spelled * len(axes), strict=False)]
    sure = all(
        own or not axis.by_group or axis.covers == 1 for own, axis in zip(local, axes, strict=True)
    )
    if any(local) or any(axis.by_group for axis in axes):
        wide = [f"get_local_id({at})" in kernel.code for at in range(len(axes))]
        local = [
            own or (GROUP_PARAM if asks else "1") for own, asks in zip(local, wide, strict=True)
        ]
    else:
        local = []
    grid = []
    for at, axis in enumerate(axes):
        length = (*dims, "1", "1")[at + bool(shared)]
        if not axis.by_group:
            grid.append(length if covers[at] == "1" else f"{length} / {_grouped(covers[at])}")
        else:
            count = length if covers[at] == "1" else f"cdiv({length}, {covers[at]})"
            grid.append(count if local[at] == "1" else f"{count} * {_grouped(local[at])}")
    flat_images = any(p.kind == IMAGE and p.image == "2d" for p in kernel.parameters)
    rank = max(len(dims), len({*sizes}) - 1, *map(len, shapes.values()))
    extent = {1: 1 << 20, 2: 1024}.get(rank, 64 if flat_images else 128)
    guarded = all(axis.guarded or axis.by_group for axis in axes)
    pad = guarded and not all(axis.by_group for axis in axes)
    return Launch(dict.fromkeys(sizes, extent), dims, grid, local, covers, pad, sure, shapes, rows)


def _dims(kernel: Kernel, axes: list[Axis], shared: str, integers: list[str]) -> list[str]:
    """A name for each axis of the data, which may have more than the launch."""
    bounds = [shared, axes[0].bound] if shared else [axis.bound for axis in axes]
    lengths = [name for name in integers if _is_length(name)]
    strided = any(
        STRIDE.fullmatch(p.name) and not re.search("_x$|nb.?0", p.name) for p in kernel.parameters
    )
    planar = {0, 1} <= {*map(_axis_named, lengths)} or {"m", "n"} <= {n.lower() for n in lengths}
    bounds += [""] * (len(bounds) == 1 and (planar or (strided and len(lengths) > 1)))
    dims: list[str] = []
    for at, bound in enumerate(bounds):
        spare = [name for name in lengths if name not in (*bounds, *dims)]
        fitting = [n for n in spare if _axis_named(n) == at] or [
            n for n in spare if _axis_named(n) is None
        ]
        made_up = "n" if len(bounds) == 1 else ("nx", "ny", "nz")[at]
        dims.append(
            next(
                n
                for n in (bound, *fitting, *spare[: at == 1], made_up, made_up + "_")
                if n and n not in dims
            )
        )
    return dims
