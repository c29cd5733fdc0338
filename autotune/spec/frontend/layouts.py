"""Clang's types as layouts, and a kernel's parameters."""

import re
from typing import Any

from clang.cindex import CursorKind, TypeKind

from autotune.spec.frontend import library
from autotune.spec.frontend.facts import IMAGE, OTHER, POINTER, SAMPLER, VALUE, Layout, Parameter

_QUALIFIERS = r"\b(__(global|local|constant|private|generic|(read|write)_\w+)|const|volatile)\b"
_UNSIGNED = {"CHAR_U", "UCHAR", "USHORT", "UINT", "ULONG", "ULONGLONG"}
_SIGNED = {"CHAR_S", "SCHAR", "SHORT", "INT", "LONG", "LONGLONG"}
_STEMS = {getattr(TypeKind, name).value: "uint" for name in (*_UNSIGNED, "POINTER")}
_STEMS |= {getattr(TypeKind, name).value: "int" for name in _SIGNED}
_HALF, _FLOAT16, _EXT_VECTOR, _ATOMIC = 31, 32, 176, 177
_STEMS |= dict.fromkeys((_HALF, _FLOAT16, TypeKind.FLOAT.value, TypeKind.DOUBLE.value), "float")
ARRAYS = TypeKind.CONSTANTARRAY.value, TypeKind.INCOMPLETEARRAY.value


def kind_of(type_: Any) -> int:
    """As a number, since the bindings have no name for some kinds."""
    return int(type_._kind_id)


def _compiled(type_: Any) -> bool:
    """Clang takes int for a typedef that did not."""
    while True:
        if kind_of(type_) in ARRAYS:
            type_ = type_.element_type
        elif kind_of(type_) == TypeKind.POINTER.value:
            type_ = type_.get_pointee()
        elif (named := type_.get_declaration()).kind != CursorKind.TYPEDEF_DECL:
            return True
        elif library.is_invalid(named):
            return False
        else:
            type_ = named.underlying_typedef_type


def layout_of(written: Any, in_array: bool = False) -> Layout:
    if not _compiled(written):
        return None
    kind = kind_of(type_ := written.get_canonical())
    if kind in _STEMS:
        return f"{_STEMS[kind]}{8 * size}" if (size := type_.get_size()) <= 8 else None
    if kind == TypeKind.BOOL.value:
        return "bool"
    if kind == TypeKind.ENUM.value:
        return layout_of(type_.get_declaration().enum_type)
    if kind == _ATOMIC:
        stem = re.search("float|double|unsigned|$", type_.spelling)
        assert stem
        return {"": "int", "unsigned": "uint"}.get(stem[0], "float") + str(8 * type_.get_size())
    if kind in (_EXT_VECTOR, TypeKind.VECTOR.value):
        # A subarray has no gaps, so in an array a 3-vector shows its fourth lane.
        lanes = type_.element_count
        return [layout_of(type_.element_type), [lanes + (in_array and lanes == 3)]]
    if kind == TypeKind.CONSTANTARRAY.value:
        item = layout_of(type_.element_type, True)
        base, shape = item if isinstance(item, list) else (item, [])
        return base and [base, [type_.element_count, *shape]]
    return _record(type_) if kind == TypeKind.RECORD.value else None


def _record(type_: Any) -> Layout:
    if (size := type_.get_size()) <= 0:
        return None
    fields: list[tuple[str, Layout, int]] = []
    for field in type_.get_fields():
        if (layout := layout_of(field.type)) is None or field.is_bitfield():
            return None
        start = field.get_field_offsetof() // 8
        if re.fullmatch(r"[\w$]+", field.spelling):
            fields.append((field.spelling, layout, start))
        elif isinstance(layout, dict):  # the fields of a nameless struct or union are its parent's
            offsets = (start + offset for offset in layout["offsets"])
            fields += zip(layout["names"], layout["formats"], offsets, strict=True)
    columns = ([field[at] for field in fields] for at in range(3))
    return dict(zip(("names", "formats", "offsets"), columns, strict=True)) | {"itemsize": size}


def _bare(spelling: str) -> str:
    return " ".join(re.sub(_QUALIFIERS, " ", spelling).split())


def parameter_of(cursor: Any, number: int) -> Parameter:
    valid = not library.is_invalid(cursor) and _compiled(cursor.type)
    name, type_ = cursor.spelling or f"arg{number}", cursor.type.get_canonical()
    full = type_.spelling
    if (kind := kind_of(type_)) == TypeKind.POINTER.value or kind in ARRAYS:
        target = type_.element_type if kind in ARRAYS else type_.get_pointee()
        words = re.findall(r"\w+", full.partition("*")[0])
        space = next((s for s in ("local", "constant") if f"__{s}" in words), "global")
        const = "const" in words or space == "constant"
        written, rows = re.split(r"\(?[*\[]", cursor.type.spelling)[0], ""
        while kind_of(target) == TypeKind.CONSTANTARRAY.value:  # a pointer to rows
            target, rows = target.element_type, f"{rows}[{target.element_count}]"
        layout = layout_of(target) if valid else None
        marks = " ".join([f"__{space}", *(w for w in ("const", "volatile") if w in words)])
        found = Parameter(
            name,
            POINTER,
            _bare(written) + rows * ("(" in cursor.type.spelling),
            layout,
            space,
            const,
        )
        return found._replace(writes=not const, qualifiers=marks)
    written = _bare(cursor.type.spelling)
    if image := re.search(r"\bimage(\dd\w*)_t$", full):
        const, shape = "__read_only" in full, image[1].replace("1d_buffer", "buffer")
        reads, access = (
            "__write_only" not in full,
            "".join(re.findall(r"__(?:read|write)_\w+", full)),
        )
        return Parameter(name, IMAGE, written, None, "", const, shape, reads, not const, access)
    if kind == TypeKind.OCLSAMPLER.value:
        return Parameter(name, SAMPLER, written, None, writes=False)
    layout = layout_of(type_) if valid else None
    return Parameter(name, OTHER if valid and not layout else VALUE, written, layout, writes=False)


def named_type(cursor: Any) -> tuple[str, Layout] | None:
    """The type that a declaration names."""
    tags = {CursorKind.STRUCT_DECL: "struct ", CursorKind.UNION_DECL: "union "}
    tags |= {CursorKind.ENUM_DECL: "enum ", CursorKind.TYPEDEF_DECL: ""}
    if cursor.kind not in tags or not cursor.spelling.isidentifier():
        return None
    layout = layout_of(cursor.type)
    return (tags[cursor.kind] + cursor.spelling, layout) if layout else None
