description: 2D correlation with a k x k filter and zeros beyond the edges
source: ../kernels/conv2d.cl
kernel: conv2d
reference: ../kernels/conv2d.py:reference
sizes:
  - {height: 4096, width: 4096, k: 5}
params:
  VW: [1, 2, 4, 8, 16]    # vector width
  WX: [1, 2, 4]           # vectors per work item along x
  WY: [1, 2, 4, 8, 16]    # rows per work item
  UNROLL: [0, 1]          # unroll the loop over input rows
defines:
  K: k
  ALIGNED: 1 if width % VW == 0 else 0
constraints:
  - k % 2 == 1
  # Registers, and the time to compile the unrolled filter. A GPU pays for each lane of a vector.
  - WX * WY <= 16 if is_cpu else WX * VW <= 8 and WX * WY * VW <= 64
  - not UNROLL or k * k * WX * WY * (1 if is_cpu else VW) <= (500 if is_cpu else 3600)
global: [width / (VW * WX), height / WY]
pad: true
args:
  - {name: image, role: in, dtype: float32, shape: [height, width]}
  - {name: weights, role: in, dtype: float32, shape: [k, k]}
  - {name: out, role: out, dtype: float32, shape: [height, width]}
  - {name: height, dtype: int32, value: height}
  - {name: width, dtype: int32, value: width}
flops: 2 * k * k * height * width
