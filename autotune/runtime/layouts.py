"""Whether the memory that a caller brings is what an argument needs."""

from typing import Any

import numpy as np
import pyopencl as cl

from autotune.backend import images
from autotune.backend.opencl.pyopencl_driver import region_of
from autotune.errors import CallError
from autotune.model.plan import CHANNELS, IMAGE_RANKS, Slot
from autotune.spec.infer import Layout, layout_of
from autotune.spec.model import Arg
from autotune.spec.views import leaves, same_struct

_TYPES = {code: kind for kind, code in images.CHANNEL_TYPES.items()}


def is_bare(value: Any) -> bool:
    """Whether it is a buffer, which has a size but no shape or type."""
    return isinstance(value, cl.MemoryObjectHolder) and not isinstance(value, cl.Image)


def kind_of(value: Any) -> object:
    """What a prepared call depends on, of an argument that is not a pyopencl array."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    if isinstance(value, cl.Image):
        return value.type, region_of(value), repr(value.format), value.context
    return (value.size, value.context) if is_bare(value) else type(value)


def layout_for(arg: Arg, value: Any, context: cl.Context, where: str) -> Layout:
    """With the axes in the users' order. A bare buffer's is its size in bytes, and no type."""
    from pyopencl.array import Array

    if not isinstance(value, np.ndarray):
        if not (
            isinstance(value, cl.Image) if arg.image else is_bare(value) or isinstance(value, Array)
        ):
            kind = "image" if arg.image else "array, a buffer"
            raise CallError(
                f"{where} must be a pyopencl {kind} or a numpy array, not {type(value).__name__}"
            )
        if value.context != context:
            raise CallError(f"{where} belongs to another context than the queue")
        if arg.image or is_bare(value):
            return _image_layout(arg, value, where) if arg.image else ((value.size,), None)
        if value.size and not _is_dense(arg, value):
            order = "column-major" if arg.order == "f" else "C-contiguous"
            raise CallError(f"{where} is not {order}; pass a copy that is")
    if arg.struct is None or value.dtype == np.uint8:
        return layout_of(value)
    fields = [sorted(dict(leaves(np.zeros(0, each)))) for each in (value.dtype, arg.struct)]
    convertible = isinstance(value, np.ndarray) and fields[0] == fields[1]
    if not (convertible or (value.dtype.names and same_struct(value.dtype, arg.struct))):
        why = f"has dtype {value.dtype}, but the kernel's {arg.dtype} is {arg.struct}"
        raise CallError(f"{where} {why}")
    return (*value.shape, arg.struct.itemsize), np.dtype(np.uint8)


def _is_dense(arg: Arg, array: Any) -> bool:
    if arg.order != "f" or array.ndim < (rank := len(arg.shape)):
        return bool(array.flags.c_contiguous)
    return bool(array.transpose((*range(rank)[::-1], *range(rank, array.ndim))).flags.c_contiguous)


def _image_layout(arg: Arg, image: Any, where: str) -> Layout:
    dtype, normalized = _TYPES.get(image.format.channel_data_type, ("", False))
    if image.type != images.KINDS[arg.image] or not dtype or normalized != arg.normalized:
        wanted = f"{'normalised ' * arg.normalized}{arg.dtype}"
        raise CallError(f"{where} must be an image of the kind '{arg.image}' with {wanted} pixels")
    if arg.channels and image.format.channel_order != CHANNELS[arg.channels][0]:
        raise CallError(f"{where} must be an image with the channels {arg.channels}")
    lanes, extents = image.format.channel_count, region_of(image)[: IMAGE_RANKS[arg.image]]
    return (*extents[::-1], *[lanes] * (lanes > 1)), np.dtype(dtype)


def mismatch(arg: Arg, slot: Slot, value: Any, layout: Layout, exact: bool) -> str:
    """What it has and what it must have, if they differ. A bare buffer may be larger, unless `exact`."""
    (shape, dtype), rank = layout, len(arg.shape)
    if dtype is None:
        needed = slot.offset + slot.nbytes
        fits = shape[0] == needed if exact else shape[0] >= needed
        mend = "; pass the sizes by name if it is larger on purpose" * (shape[0] > needed)
        return "" if fits else f"has {shape[0]:,} bytes; SIZE it must have {needed:,}{mend}"
    wanted = slot.shape[:rank][:: -1 if arg.order == "f" else 1] + slot.shape[rank:]
    converted = slot.element == "bfloat16" and isinstance(value, np.ndarray) and dtype == "float32"
    if shape == wanted and (dtype == slot.dtype or converted):
        return ""
    if slot.element.startswith("complex") or arg.struct is not None:
        wanted = wanted[:-1]
    kind = arg.dtype if arg.struct is not None else slot.element or slot.dtype
    has = layout if arg.image else (value.shape, value.dtype) if slot.element else layout
    return (
        f"has shape {has[0]} and dtype {has[1]}; SIZE it must have shape {wanted} and dtype {kind}"
    )
