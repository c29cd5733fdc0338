description: Matrix transpose
source: ../kernels/transpose.cl
kernel: transpose
reference: ../kernels/transpose.py:reference
sizes:
  - {rows: 4096, columns: 4096}
params:
  VW: [1, 2, 4, 8, 16]  # vector width
  WY: [1, 4, 8, 16]     # rows per work item
  TILE: [0, 1]          # transpose in local memory
  GROUP_X: [16, 4, 8, 32, 64]
  GROUP_Y: [4, 8, 16, 32]
defines:
  ALIGNED_ROWS: 1 if rows % VW == 0 else 0
  ALIGNED_COLUMNS: 1 if columns % VW == 0 else 0
constraints:
  - WY % VW == 0
  - is_cpu or (VW <= 4 and GROUP_X * GROUP_Y >= 64)
  - GROUP_X * GROUP_Y <= 512
  # A CPU's local memory is its ordinary cache, so a tile is only one more copy.
  - not TILE or (not is_cpu and GROUP_Y * WY * (GROUP_X * VW + 1) * 4 <= local_mem_size)
global: [columns / VW, rows / WY]
local: [GROUP_X, GROUP_Y]
pad: true
args:
  - {name: matrix, role: in, dtype: float32, shape: [rows, columns]}
  - {name: out, role: out, dtype: float32, shape: [columns, rows]}
  - {name: rows, dtype: int32, value: rows}
  - {name: columns, dtype: int32, value: columns}
