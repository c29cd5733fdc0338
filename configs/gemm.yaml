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
  TILE_K: [0, 4, 8, 16, 32]  # depth of the slices in local memory, or 0 for none
  GROUP_M: [8, 1, 2, 4, 16, 32]
  GROUP_N: [8, 1, 2, 4, 16, 32]
  SPLIT: [1, 8, 16, 32, 64]  # work items that share a part of c, each with a part of k
defines:
  ALIGNED_K: 1 if k % VW == 0 else 0
  ALIGNED_N: 1 if n % VW == 0 else 0
constraints:
  # Registers. A GPU pays for each lane of a vector.
  - WM * WN <= 24 if is_cpu else WM * WN * VW <= (128 if TILE_K else 32)
  - GROUP_M * GROUP_N * SPLIT <= (256 if SPLIT == 1 or WM * WN > 4 else 512)
  - is_cpu or (VW <= 4 and WM != 6 and GROUP_N > 1)
  # A CPU's local memory is its ordinary cache, so a slice is only one more copy.
  - TILE_K == 0 or (VW == 4 and not is_cpu)
  - TILE_K * WM * WN <= 512  # the time to compile the unrolled slice
  - SPLIT > 1 or (GROUP_M >= 8 and GROUP_N not in [2, 4] and TILE_K != 4)
  - SPLIT > 1 or TILE_K == 0 or WM % 4 == 0
  - SPLIT > 1 or 8 * TILE_K * (GROUP_M * WM + VW + GROUP_N * WN * VW) <= local_mem_size
  # A split pays only where c leaves much of the device idle. It keeps two slices in registers.
  - SPLIT == 1 or (m * n <= 4096 * compute_units and GROUP_M * GROUP_N * SPLIT >= 64)
  - SPLIT == 1 or (TILE_K > 0 and WN <= 2 and GROUP_M <= min(WM, 4) and GROUP_N <= 16)
  - SPLIT == 1 or 2 * TILE_K * (WM + WN * VW) + WM * WN * VW <= 192
global: [n / (WN * VW), m / WM, SPLIT]
local: [GROUP_N, GROUP_M, SPLIT]
pad: true
args:
  - {name: a, role: in, dtype: T, shape: [m, k]}
  - {name: b, role: in, dtype: T, shape: [k, n]}
  - {name: c, role: out, dtype: T, shape: [m, n]}
  - {name: m, dtype: int32, value: m}
  - {name: n, dtype: int32, value: n}
  - {name: k, dtype: int32, value: k}
flops: 2 * m * n * k
