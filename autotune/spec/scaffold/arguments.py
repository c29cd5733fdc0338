"""The arguments of a first spec: dense arrays, offsets of 0, and strides that fit the shapes."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.model.plan import IMAGE_RANKS, Role
from autotune.spec import dtypes
from autotune.spec.agreement import texel_suffixes
from autotune.spec.frontend.facts import IMAGE, POINTER, SAMPLER, Parameter, dtype_of
from autotune.spec.model import LOCALS
from autotune.spec.scaffold.launch import OFFSET, STRIDE, Launch, Params
from autotune.spec.scaffold.reading import Reading, element_of

_TEXELS = {"f": "float4", "h": "half4", "i": "int4", "ui": "uint4"}
_STRIDE_AXES = (
    r".*(stride|step)_?x|nb\d?0",
    r"(?!)",
    r".*(stride|step)_?z|nb\d?2|.*(batch|slice|plane).*",
    r".*(stride|step)_?w|nb\d?3",
)
_CAST = r"\((?:const )?__(?:global|constant) ([\w ]+?) \*(?:const|restrict)?\)"


class Arguments:
    def __init__(self, reading: Reading, params: Params, launch: Launch) -> None:
        self._kernel, self._facts, self._launch = reading.kernel, reading.facts, launch
        counts = (v for n, v in reading.values.items() if re.fullmatch(r"(?i)[sd]?cn", n))
        self._channels = max(({"2": 2, "3": 4, "4": 4}.get(v, 1) for v in counts), default=1)
        """Of a pixel behind a pointer to bytes. Three get the room of four."""
        self._builds = [kernel for builds in params.values() for kernel in builds.values()]
        self._pointers = [
            p for p in self._kernel.parameters if p.kind == POINTER and p.space != "local"
        ]

    def role(self, parameter: Parameter) -> str:
        if parameter.kind not in (POINTER, IMAGE):
            return Role.SAMPLER if parameter.kind == SAMPLER else Role.SCALAR
        if parameter.space == "local":
            return Role.LOCAL
        if not any(p.writes and p.space != "local" for p in self._kernel.parameters):
            return Role.IN if parameter.const else Role.INOUT  # it waits for some #ifdef
        return Role.IN if not parameter.writes else Role.INOUT if parameter.reads else Role.OUT

    def line(self, parameter: Parameter) -> str:
        role, note = self.role(parameter), ""
        if role == Role.SAMPLER:
            keys = "sampler: {addressing: clamp_to_edge, filter: nearest}"
        elif role == Role.SCALAR:
            keys, note = self._scalar(parameter)
        elif parameter.kind == IMAGE:
            keys = f"role: {role}, {self._image(parameter)}"
        else:
            dtype, note = self._element(parameter)
            launch = self._launch
            group = " * ".join(
                n for n in launch.local_size or LOCALS[: len(launch.covers)] if n != "1"
            )
            axes = launch.shapes.get(parameter.name) or self._dense()
            shape = group or "1" if role == Role.LOCAL else ", ".join(axes)
            keys = f"role: {role}, dtype: {dtype}, shape: [{shape}]"
            name = parameter.name
            test = rf"(if \(|!|&& |\|\| ){name}(\)| &&| \|\|)|\b{name} (\?|[!=]= \(*(0|void))"
            note = (
                "may be NULL: {name: " + name + ", value: null}"
                if re.search(test, self._kernel.code)
                else note
            )
        return f"  - {{name: {_quoted(parameter.name)}, {keys}}}" + f"  # {note}" * bool(note)

    def _dense(self) -> list[str]:
        """As large as any array whose shape shows."""
        return max([self._launch.dims[::-1], *self._launch.shapes.values()], key=len)

    def _image(self, parameter: Parameter) -> str:
        own = texel_suffixes(self._kernel, self._kernel.parameters.index(parameter))
        suffixes = iter(sorted(own) or re.findall(r"_image(f|h|i|ui)\(", self._kernel.code))
        rank, dims = IMAGE_RANKS.get(parameter.image, 2), self._launch.dims
        folded = max(len(dims) - rank + 1, 1)
        shape = [" * ".join(dims[:folded]), *dims[folded:], "1", "1"][:rank]
        dtype = _TEXELS[next(suffixes, "f")]
        return f"image: {parameter.image}, dtype: {dtype}, shape: [{', '.join(reversed(shape))}]"

    def _is_bytes(self, parameter: Parameter) -> bool:
        return parameter.layout in ("uint8", "int8") or parameter.type == "void"

    def _cast_to(self, name: str) -> tuple[str, int] | None:
        """The wider type that the kernel makes of a pointer to bytes, or of its namesakes, or of any."""
        code, stem = self._kernel.code, re.sub(r"_?ptr$", "", name)
        between = rf"(?:\(|{_CAST.replace('([', '(?:[')})*"
        indexed = re.search(rf"(?<![&)])\b{name}\[|\*\({name} \+", code)
        for after in (rf"{between}{name}\b", rf"[(&]*{stem}", "")[: 1 if indexed else 3]:
            found = (element_of(cast, self._facts) for cast in re.findall(_CAST + after, code))
            if wide := Counter(each for each in found if each and not each[0].endswith("int8")):
                return wide.most_common(1)[0][0]
        return None

    def _element(self, parameter: Parameter) -> tuple[str, str]:
        """An array's dtype, and a remark."""
        found = self._cast_to(parameter.name) if self._is_bytes(parameter) else None
        if found or (self._is_bytes(parameter) and self._channels > 1):
            name, lanes = found or ("uint8", 1)
            whole = self._launch.covers[0] == "1" and not self._launch.local_size
            doubt = "TODO: the kernel takes bytes; is this their type?"
            return dtypes.spell(name, max(lanes if whole else 1, self._channels)), doubt
        if parameter.layout is None:
            return "float32", f"TODO: the type of {parameter.type}"
        if (layout := dtype_of(parameter.layout)).names:
            return parameter.type, ""
        at = self._kernel.parameters.index(parameter)
        steady = all(kernel.parameters[at].layout == parameter.layout for kernel in self._builds)
        return dtypes.spell(layout.base.name, (*layout.shape, 1)[0] if steady else 1), ""

    def _scalar(self, parameter: Parameter) -> tuple[str, str]:
        if parameter.layout is None:
            return "dtype: float32, value: 1", f"TODO: the type of {parameter.type}"
        layout = dtype_of(parameter.layout)
        value, known = self._value(parameter.name, layout)
        dtype = (
            parameter.type
            if layout.names
            else dtypes.spell(layout.base.name, (*layout.shape, 1)[0])
        )
        return f"dtype: {dtype}, value: {value}", "" if known else "TODO: its value"

    def _value(self, name: str, layout: np.dtype[Any]) -> tuple[str, bool]:
        """Its text, and whether it follows from the sizes."""
        if layout.base.names:
            inner: Mapping[str, Any] = layout.base.fields or {}
            pairs = (f"{_quoted(n)}: {self._value(n, kind)[0]}" for n, (kind, *_) in inner.items())
            return "{" + ", ".join(
                pairs
            ) + "}" if not layout.shape else f"[{{{', '.join(pairs)}}}]", False
        if layout.base.kind == "f":
            within = re.search("(?i)thresh|min|low", name)  # of the random inputs
            return "0.00001" if name.lower().startswith(
                "eps"
            ) else "0.5" if within else "1.5", False
        if length := self._launch.length(name):
            return length, True
        if OFFSET.fullmatch(name):
            return "0", True
        if STRIDE.fullmatch(name) and (stride := self._stride(name)):
            return stride, True
        return "0" if re.search("(?i)pad", name) else "1", bool(re.fullmatch(r"\w*inc[xy]?", name))

    def _stride(self, name: str) -> str | None:
        """In bytes or elements, as the pointer that it belongs to counts."""
        names = [parameter.name for parameter in self._kernel.parameters]
        before = [
            p
            for p in self._pointers
            if name not in names or names.index(p.name) < names.index(name)
        ]
        if not (near := before[::-1] or self._pointers):
            return None
        owner = max(near, key=lambda p: _shared_start(p.name, name))
        windowed = any(re.search("(?i)pad|dilat|kernel|filter", other) for other in names)
        if name.lower().startswith(("stride", "step")) and windowed:
            return None  # of a convolution's window
        axis = next(
            (at for at, form in enumerate(_STRIDE_AXES) if re.fullmatch(form, name.lower())), 1
        )
        factors = self._launch.dims[:axis] if self._launch.dims[1:] else []
        if re.search(r"step_[xyz]$", name) and self._launch.covers[axis:]:
            factors = [*factors, self._launch.covers[axis]]
        if self._is_bytes(owner) or re.match(r"nb\d|.*bytes", name):
            element = dtypes.parse(self._element(owner)[0])
            size = (
                np.dtype(element[0]).itemsize * (element[1] + (element[1] == 3))
                if element
                else dtype_of(owner.layout).itemsize
            )
            factors = [str(size), *factors]
        return " * ".join(factor for factor in factors if factor != "1") or "1"


def _shared_start(one: str, other: str) -> int:
    return sum(other.startswith(one[:end]) for end in range(1, len(one) + 1))


def _quoted(name: str) -> str:
    """YAML reads some names as other things."""
    return (
        f'"{name}"' if name.lower() in ("null", "true", "false", "yes", "no", "on", "off") else name
    )
