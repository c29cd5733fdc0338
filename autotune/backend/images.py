"""An image argument in OpenCL's own numbers."""

from typing import NamedTuple

import numpy as np

from autotune.model.plan import CHANNELS, IMAGE_RANKS, Role, Slot

KINDS = {
    "2d": 0x10F1,
    "3d": 0x10F2,
    "2d_array": 0x10F3,
    "1d": 0x10F4,
    "1d_array": 0x10F5,
    "buffer": 0x10F6,
}
ORDERS = {CHANNELS[name][1]: CHANNELS[name][0] for name in ("r", "rg", "rgba")}
"""The usual ones, by the number of channels."""
CHANNEL_TYPES = {
    ("int8", True): 0x10D0,
    ("int16", True): 0x10D1,
    ("uint8", True): 0x10D2,
    ("uint16", True): 0x10D3,
    ("int8", False): 0x10D7,
    ("int16", False): 0x10D8,
    ("int32", False): 0x10D9,
    ("uint8", False): 0x10DA,
    ("uint16", False): 0x10DB,
    ("uint32", False): 0x10DC,
    ("float16", False): 0x10DD,
    ("float32", False): 0x10DE,
}
"""By the numpy type, and whether it is normalised."""
READ_WRITE = 1
_ACCESS: dict[str, int] = {Role.IN: 4, Role.OUT: 2}


class ImageForm(NamedTuple):
    """The arguments of `clCreateImage`. An unused extent is 0."""

    flags: int
    kind: int
    order: int
    channel_type: int
    width: int
    height: int
    depth: int
    layers: int
    nbytes: int
    """Of its pixels. An image of the kind `buffer` lies in a new buffer of this size."""

    @property
    def region(self) -> tuple[int, ...]:
        """The whole image, as a copy takes it."""
        return (*filter(None, (self.width, self.height, self.depth, self.layers)), 1, 1)[:3]


def form_of(slot: Slot) -> ImageForm:
    """Its pixels lie in memory as an array of the slot's type and shape does."""
    rank, layered = IMAGE_RANKS[slot.image], slot.image.endswith("array")
    width, height, depth = (*slot.shape[layered:rank][::-1], 0, 0)[:3]
    count = int(np.prod(slot.shape[rank:]))
    order = CHANNELS[slot.channels][0] if slot.channels else ORDERS[count]
    format_ = order, CHANNEL_TYPES[slot.dtype, slot.normalized]
    extents = width, height, depth, slot.shape[0] * layered
    flags = _ACCESS.get(slot.role, READ_WRITE)
    return ImageForm(flags, KINDS[slot.image], *format_, *extents, slot.nbytes)
