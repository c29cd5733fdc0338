"""One run of Kernel Tuner on a conv3d spec, for benchmarks/tuning.py. Prints how many configs it tried."""

import argparse
import json
import os
import random
from pathlib import Path

import kernel_tuner
import numpy as np
import pyopencl as cl
from kernel_tuner.backends.opencl import OpenCLFunctions

from autotune.backend.opencl import pocl
from autotune.backend.opencl.discover import all_devices, described
from autotune.spec.read import read_spec


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec")
    parser.add_argument("device", type=int)
    parser.add_argument("--strategy", default="random_sample")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--goal", type=Path, help="leave once one of these configs has been tried")
    options = parser.parse_args()
    random.seed(options.seed)
    np.random.seed(options.seed)

    spec, handle = read_spec(options.spec), all_devices()[options.device]
    pocl.prepare(described(handle))
    size = spec.sizes[0]
    shape, rng = [size[name] for name in ("depth", "height", "width")], np.random.default_rng(0)
    volume, weights = rng.random(shape, np.float32), rng.random((size["k"],) * 3, np.float32)
    answer = spec.reference({"volume": volume, "weights": weights}, size)
    good = json.loads(options.goal.read_text()) if options.goal else []

    # It cannot pass a __local pointer, so one is put in a placeholder's stead. These configs ignore it.
    upload = OpenCLFunctions.ready_argument_list
    OpenCLFunctions.ready_argument_list = lambda self, given: [
        cl.LocalMemory(16) if at == 3 else value for at, value in enumerate(upload(self, given))
    ]

    def watch(row):
        if {name: row[name] for name in spec.params} in good:
            print("reached", flush=True)
            os._exit(0)
        return 0

    results, _ = kernel_tuner.tune_kernel(
        spec.kernel,
        spec.source,
        shape[::-1],
        [volume, weights, np.zeros_like(volume), np.int32(0), *map(np.int32, shape)],
        {name: list(values) for name, values in spec.params.items()},
        block_size_names=["LOCAL_X", "LOCAL_Y", "LOCAL_Z"],
        grid_div_x=["LOCAL_X", "VW", "WX"],
        grid_div_y=["LOCAL_Y", "WY"],
        grid_div_z=["LOCAL_Z", "WZ"],
        restrictions=[
            "UNROLL == 1 or WZ <= 4",
            f"LOCAL_X * LOCAL_Y <= {handle.max_work_group_size}",
        ],
        compiler_options=["-DT=float", "-DT_IS_float=1", f"-DK={size['k']}", "-DALIGNED=1"],
        answer=[None, None, answer, None, None, None, None],
        atol=1e-3,
        lang="OpenCL",
        platform=cl.get_platforms().index(handle.platform),
        device=handle.platform.get_devices().index(handle),
        strategy=options.strategy,
        strategy_options={"max_fevals": options.count},
        metrics={"watched": watch},
        quiet=True,
    )
    print(len(results))


if __name__ == "__main__":
    main()
