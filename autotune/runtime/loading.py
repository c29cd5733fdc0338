"""`load` and `context`."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from autotune.backend.opencl import vendor
from autotune.backend.opencl.discover import all_devices, described
from autotune.db import store
from autotune.errors import DeviceError
from autotune.runtime.kernel import Kernel
from autotune.runtime.lookup import device_of
from autotune.spec.read import SpecLike, read_spec


def load(
    spec: SpecLike,
    queue: cl.CommandQueue,
    db: store.PathLike | None = None,
    *,
    strict: bool = False,
) -> Kernel:
    """A callable that runs the kernel on `queue` with the best known config for each size."""
    read = read_spec(spec)
    return Kernel(read, queue, store.locate(db, read.folder), strict)


def context(device: Any = None, spec: SpecLike | None = None) -> cl.Context:
    """A context like the tuner's: on the same default device, and with the spec's Qualcomm hints.

    `device` is as for `lookup`.
    """
    wanted, handles = device_of(device), all_devices()
    same = sorted((h for h in handles if described(h) == wanted), key=lambda h: h != device)
    if not same:
        raise DeviceError(f"this process does not see the device {wanted.device_name}")
    return vendor.context(same[0], read_spec(spec).hints if spec else {})
