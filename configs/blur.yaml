description: Separable filter of k taps along both axes, in two steps
source: ../kernels/blur.cl
reference: ../kernels/blur.py:reference
sizes:
  - {height: 4096, width: 4096, k: 7}
params:
  VW: [1, 2, 4, 8, 16]        # along x: vector width
  WX: [1, 2, 4]               # along x: vectors per work item
  COLUMNS: [1, 2, 4, 8, 16]   # along y: vector width
  WY: [1, 2, 4, 8, 16]        # along y: rows per work item
defines:
  K: k
  ALIGNED: 1 if width % VW == 0 else 0
  COLUMNS_ALIGNED: 1 if width % COLUMNS == 0 else 0
constraints:
  - k % 2 == 1
  # Registers. A GPU pays for each lane of a vector.
  - is_cpu or WX * VW <= 8
  - is_cpu or WY * COLUMNS <= 64 and COLUMNS <= 4
args:
  - {name: image, role: in, dtype: float32, shape: [height, width]}
  - {name: weights, role: in, dtype: float32, shape: [k]}
  - {name: rows, role: scratch, dtype: float32, shape: [height, width]}
  - {name: out, role: out, dtype: float32, shape: [height, width]}
  - {name: height, dtype: int32, value: height}
  - {name: width, dtype: int32, value: width}
steps:
  - kernel: along_x
    args: [image, weights, rows, height, width]
    global: [width / (VW * WX), height]
    pad: true
  - kernel: along_y
    args: [rows, weights, out, height, width]
    global: [width / COLUMNS, height / WY]
    pad: true
flops: 4 * k * height * width
