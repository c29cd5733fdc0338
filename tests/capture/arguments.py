"""A program with every kind of argument, and every way to wait for a launch."""

import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyopencl as cl

SOURCE = """
#include "lib/types.h"
kernel void mixed(global Point *points, Params p, float2 pair, float huge, global int *none,
                  local float *tile, int lambda) {
  int i = get_global_id(0);
  tile[get_local_id(0)] = p.gain * SCALE + p.shift.y + pair.x + (huge > 1) + (none == 0) + lambda;
  points[i].mass += tile[get_local_id(0)];
}
kernel void add(global int *out, global const int *a, global const int *b, int n, float by) {
  int i = get_global_id(0);
  if (i < n) out[i] += (a[i] + b[i] + BIAS) * by;
}
kernel void look(read_only image2d_t from, sampler_t how, write_only image2d_t to) {
  int2 at = (int2)(get_global_id(0), get_global_id(1));
  write_imagef(to, at, read_imagef(from, how, convert_float2(at) * 0.75f));
}
kernel void late(global int *out, global const int *in) { out[get_global_id(0)] = in[0] + 1; }
kernel void shared(global int *out) { out[get_global_id(0)] = 1; }
kernel void large(global int *out) { out[get_global_id(0)] = 1; }
"""
TYPES = """#include "../scale.h"
typedef struct { float gain; int2 shift; } Params;
typedef struct { float mass; short id; } Point;
"""
context = cl.Context(next(p for p in cl.get_platforms() if "debian" in p.version).get_devices())
queue, flags = cl.CommandQueue(context), cl.mem_flags
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "lib").mkdir()
    Path(folder, "lib/types.h").write_text(TYPES)
    Path(folder, "scale.h").write_text("#define SCALE 3\n")
    program = cl.Program(context, SOURCE).build(["-I", folder, "-D", "BIAS=(1+1)"])
kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}


def buffer(count, more=0):
    return cl.Buffer(context, more or flags.COPY_HOST_PTR, hostbuf=np.arange(count, dtype="i4"))


def show(memory, on=queue, **more):
    cl.enqueue_copy(
        on, data := np.empty(memory.size, "u1"), memory, is_blocking=False, **more
    ).wait()
    print(hashlib.sha256(data).hexdigest()[:8], flush=True)


def add(out, a, b, n, by=1.0, offset=None):
    kernels["add"](queue, (n,), None, out, a, b, np.int32(n), np.float32(by), global_offset=offset)
    show(out)


if sys.argv[1:]:
    add(buffer(32), buffer(32), buffer(32), 32, -2.5)
    os._exit(0)

params = np.array([0x40000000, 0, 4, 5], "i4").tobytes()
pair, tile, points = np.array([1.5, 2], "f4"), cl.LocalMemory(32), buffer(128)
kernels["mixed"](
    queue, (64,), (8,), points, params, pair, np.float32("inf"), None, tile, np.int32(-3)
)
show(points)

hidden = buffer(64, flags.COPY_HOST_PTR | flags.HOST_NO_ACCESS)
add(buffer(64, flags.USE_HOST_PTR), hidden, buffer(64), 64)
thread = threading.Thread(target=add, args=(buffer(48), buffer(48), buffer(48), 48, 0.5))
thread.start()
thread.join()
subprocess.run([sys.executable, __file__, "child"], check=True)
same, whole = buffer(16), buffer(4096)
add(same, same, buffer(16), 16, offset=(4,))
add(whole.get_sub_region(8192, 512), *(whole.get_sub_region(at, 2048) for at in (1024, 2048)), 128)
host = np.arange(24, dtype="i4")
twins = [cl.Buffer(context, flags.USE_HOST_PTR, hostbuf=host) for _ in "ab"]
add(twins[0], buffer(24), twins[1], 24)

format_ = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNORM_INT8)
pixels = np.arange(8 * 16 * 4, dtype="u1").reshape(8, 16, 4)
images = [
    cl.create_image(context, flags.COPY_HOST_PTR, format_, (16, 8), hostbuf=pixels) for _ in "ab"
]
sampler = cl.Sampler(context, False, cl.addressing_mode.CLAMP, cl.filter_mode.LINEAR)
kernels["look"](queue, (16, 8), None, images[0], sampler, images[1])
cl.enqueue_copy(queue, pixels, images[1], origin=(0, 0), region=(16, 8))
print(pixels.sum())

loose = cl.CommandQueue(
    context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
)
gate, out, source = cl.UserEvent(context), buffer(8), buffer(8)
written = cl.enqueue_fill_buffer(loose, source, np.int32(7), 0, 32, wait_for=[gate])
launched = kernels["late"](loose, (8,), None, out, source, wait_for=[written])
erased = cl.enqueue_fill_buffer(loose, out, np.int32(0), 0, 32, wait_for=[launched])
show(points, loose)
gate.set_status(cl.command_execution_status.COMPLETE)
show(out, loose, wait_for=[erased])
print([(q.properties, q.get_info(cl.command_queue_info.PROPERTIES_ARRAY)) for q in (queue, loose)])

kernels["shared"](queue, (8,), None, cl.SVM(svm := cl.csvm_empty(context, 8, "i4"))).wait()
kernels["large"](queue, (8,), None, buffer(1 << 19)).wait()
print(sys.stdin.read())
sys.exit(7)
