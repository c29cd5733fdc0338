description: Elementwise sum c = a + b
source: ../kernels/vecadd.cl
kernel: vecadd
reference: ../kernels/vecadd.py:reference
types: {T: [float32, int32]}
sizes:
  - {n: 16777216, T: float32}
  - {n: 16777216, T: int32}
params:
  VW: [1, 2, 4, 8, 16]  # vector width
  ITEMS: [1, 2, 4, 8]   # vectors per work item
  STREAM: [0, 1]        # write past the cache
constraints:
  - not STREAM or (is_cpu and VW >= 8)
global: [n / (VW * ITEMS)]
pad: true
args:
  - {name: a, role: in, dtype: T, shape: [n]}
  - {name: b, role: in, dtype: T, shape: [n]}
  - {name: c, role: out, dtype: T, shape: [n]}
  - {name: n, dtype: int64, value: n}
flops: n
