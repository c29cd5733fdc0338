"""An NVIDIA GPU's own count of its energy."""

from contextlib import suppress
from typing import Any

import pyopencl as cl

from autotune.backend.bench.meters import Meter


def meter_of(device: Any) -> Meter | None:
    if "cl_nv_device_attribute_query" not in device.extensions:
        return None
    try:
        import pynvml
    except ImportError:
        return None
    with suppress(pynvml.NVMLError, cl.Error, StopIteration):
        pynvml.nvmlInit()
        cards = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        # NVML lists every card, and OpenCL those that the process may see, in another order.
        same = (c for c in cards if pynvml.nvmlDeviceGetPciInfo(c).bus == device.pci_bus_id_nv)
        card = next(same) if cards[1:] else next(iter(cards))
        with suppress(pynvml.NVMLError):  # cards before Volta count nothing
            pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
            return Meter(
                "NVML", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3, True
            )
        pynvml.nvmlDeviceGetPowerUsage(card)
        return Meter("NVML", lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1e3, False, 2.0)
    return None
