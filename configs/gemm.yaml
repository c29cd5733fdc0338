description: Matrix product c = a b, row-major
source: ../kernels/gemm.cl
kernel: gemm
reference: ../kernels/gemm.py:reference
types: {T: [float32, float16]}
sizes:
  - {m: 1024, n: 1024, k: 1024}
params:
  VW: [1, 4, 8, 16]        # vector width
  WM: [1, 2, 4, 6, 8, 16]  # rows per work item
  WN: [1, 2, 4]            # vectors per work item in each row
  TILE_K: [0, 8, 16, 32]   # depth of the slices in local memory, or 0 for none
  GROUP_M: [8, 16, 32]
  GROUP_N: [8, 1, 16, 32]
defines:
  ALIGNED_K: 1 if k % VW == 0 else 0
  ALIGNED_N: 1 if n % VW == 0 else 0
constraints:
  # Registers. A GPU pays for each lane of a vector.
  - WM * WN <= 24 if is_cpu else WM * WN * VW <= (128 if TILE_K else 32)
  - GROUP_M * GROUP_N <= 256
  - is_cpu or (VW <= 4 and WM != 6 and GROUP_N > 1)
  # A CPU's local memory is its ordinary cache, so a slice is only one more copy.
  - TILE_K == 0 or (VW == 4 and WM % 4 == 0 and not is_cpu)
  - TILE_K * WM * WN <= 512  # the time to compile the unrolled slice
  - 8 * TILE_K * (GROUP_M * WM + VW + GROUP_N * WN * VW) <= local_mem_size
global: [n / (WN * VW), m / WM]
local: [GROUP_N, GROUP_M]
pad: true
args:
  - {name: a, role: in, dtype: T, shape: [m, k]}
  - {name: b, role: in, dtype: T, shape: [k, n]}
  - {name: c, role: out, dtype: T, shape: [m, n]}
  - {name: m, dtype: int32, value: m}
  - {name: n, dtype: int32, value: n}
  - {name: k, dtype: int32, value: k}
flops: 2 * m * n * k
