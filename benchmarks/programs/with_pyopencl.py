"""pyopencl's arrays, scans and random numbers, and two plain kernels. Takes the side of a grid."""

import hashlib
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.clmath
import pyopencl.clrandom

SOURCE = """
kernel void heat(global float *next, global const float *now, int n, float rate) {
  int x = get_global_id(0), y = get_global_id(1), at = y * n + x;
  float around = now[at - (x > 0)] + now[at + (x < n - 1)] + now[at - n * (y > 0)]
               + now[at + n * (y < n - 1)];
  next[at] = now[at] + rate * (around - 4 * now[at]);
}
kernel void shade(global float *out, global const float *in, int n) {
  int row = get_global_id(0), column = get_global_id(1);
  out[row * n + column] = in[row * n + column] * 0.5f + 0.25f;
}"""
n = int(sys.argv[1])
queue = cl.CommandQueue(context := cl.create_some_context(interactive=False))
program = cl.Program(context, SOURCE).build()
heat, shade = cl.Kernel(program, "heat"), cl.Kernel(program, "shade")
now = pyopencl.clrandom.PhiloxGenerator(context, seed=1).uniform(queue, (n, n), np.float32)
other = pyopencl.array.empty_like(now)
for _ in range(10):
    heat(queue, (n, n), None, other.data, now.data, np.int32(n), np.float32(0.2))
    shade(queue, (n, n), (16, 16), now.data, other.data, np.int32(n))
wave = pyopencl.clmath.sin(now) * 3 + other
counts = pyopencl.array.cumsum((wave.ravel() * 10).astype(np.int32))
for result in (wave, counts, pyopencl.array.sum(wave), pyopencl.array.max(wave)):
    print(hashlib.sha256(result.get().tobytes()).hexdigest()[:16])
