"""A captured spec's data: .npy files, and the functions that give them to the tuner."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autotune.capture.arguments import HEADER, Array, mapped
from autotune.model.trial import Size

_FUNCTIONS = '''"""The arrays that the program had before and after a launch, for each size."""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
INPUTS, OUTPUTS = {inputs!r}, {outputs!r}
FOLDERS = {{
{folders}}}

# Stored entries go stale when the files that are opened change, so every size opens all.
for file in HERE.glob("*/*.npy"):
    file.open("rb").close()


def load(size, name):
    if size not in FOLDERS:
        raise LookupError("the program has no launch of this size")
    after = HERE / FOLDERS[size] / f"{{name}}.npy"
    return np.load(after if after.exists() else after.with_name(name.split(".")[0] + ".npy"))


def inputs({names}):
    return {{_: load(({names},), _) for _ in INPUTS}}


def reference({names}, **given):
    return {{_: like(load(({names},), _ + ".after"), given.get(_)) for _ in OUTPUTS}}


def like(array, given):
    """Structs are kept as bytes."""
    return array.view(given.dtype) if given is not None and given.dtype.names else array
'''
RESERVED = {"HERE", "INPUTS", "OUTPUTS", "FOLDERS", "load", "like", "given", "rng", "_"}
"""No size may have one of these names."""


def file_of(folder: Path, name: str, after: bool) -> Path:
    """An array that the launch did not change has one file."""
    changed = folder / f"{name}.after.npy"
    return changed if after and changed.exists() else folder / f"{name}.npy"


def _header(array: Array) -> bytes:
    header, dtype = io.BytesIO(), np.dtype(array.dtype)
    facts = {"descr": dtype.str, "fortran_order": False, "shape": (array.nbytes // dtype.itemsize,)}
    np.lib.format.write_array_header_1_0(header, facts)
    assert header.tell() == HEADER
    return header.getvalue()


def _adopt(raw: Path, path: Path, array: Array) -> None:
    """Without a copy, which a full disk would have no room for. `raw` stays until the spec is whole."""
    with raw.open("r+b") as file:
        file.write(_header(array))
    try:
        os.link(raw, path)
    except OSError:  # some file systems have no links
        shutil.copyfile(raw, path)


def keep_arrays(arrays: Sequence[Array], folder: Path) -> None:
    folder.mkdir()
    for array in arrays:
        changed = any(before != after for before, after, _ in array.parts)
        for later in [False] * (array.role != "out") + [True] * changed:
            path = folder / f"{array.name}{'.after' * later}.npy"
            pieces = [(after if later else before, start) for before, after, start in array.parts]
            if len(pieces) == 1:
                _adopt(pieces[0][0], path, array)
                continue
            whole = np.zeros(array.nbytes, np.uint8)
            for file, start in pieces:
                piece = mapped(file)
                whole[start : start + len(piece)] = piece
            with path.open("wb") as out:  # numpy's own writing loses the reason for a failure
                out.write(_header(array))
                out.write(whole.data)


def write_functions(path: Path, arrays: Sequence[Array], sizes: Sequence[Size]) -> None:
    """The data of each size is in the folder of its number, beside this file."""
    text = _FUNCTIONS.format(
        inputs=[array.name for array in arrays if array.role != "out"],
        outputs=[array.name for array in arrays if array.role != "in"],
        folders="".join(f'    {(*size.values(),)}: "{at}",\n' for at, size in enumerate(sizes)),
        names=", ".join(sizes[0]),
    )
    path.write_text(text)
