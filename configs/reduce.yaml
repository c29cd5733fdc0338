description: Sum of an array, as partial sums that the host finishes
source: ../kernels/reduce.cl
kernel: reduce
reference: ../kernels/reduce.py:reference
finish: ../kernels/reduce.py:finish
sizes:
  - {n: 16777216}
params:
  VW: [1, 2, 4, 8, 16]               # vector width
  ITEMS: [1, 4, 16, 64, 256, 1024]   # vectors per work item
defines:
  IS_CPU: is_cpu
global: [n / (VW * ITEMS)]
pad: true
args:
  - {name: x, role: in, dtype: float32, shape: [n]}
  - {name: partial, role: out, dtype: float32, shape: [n / (VW * ITEMS * LOCAL_X)]}
  - {name: sums, role: local, dtype: float32, shape: [LOCAL_X]}
  - {name: n, dtype: int64, value: n}
flops: n
bytes: 4 * n
