description: 3D correlation with a k x k x k filter and zeros beyond the edges
source: ../kernels/conv3d.cl
kernel: conv3d
reference: ../kernels/conv3d.py:reference
types: {T: [float32, float16]}
sizes:
  - {depth: 256, height: 256, width: 256, k: 3}
params:
  VW: [1, 2, 4, 8, 16]          # vector width
  WX: [1, 2]                    # vectors per work item along x
  WY: [1, 2, 3, 4, 8]           # rows per work item
  WZ: [1, 2, 4, 8, 16, 32, 64]  # planes per work item
  UNROLL: [0, 1]                # unroll the filter and keep the inputs in registers
  TILE: [0, 1]                  # pass the inputs through local memory
  LOCAL_Z: [1]
defines:
  K: k
  ALIGNED: 1 if width % VW == 0 else 0
constraints:
  - k % 2 == 1
  - not UNROLL or LOCAL_Z == 1  # which a local size left to the driver would not promise
  - UNROLL or WZ <= 4           # plain loops share nothing between planes
  # A CPU's local memory is its ordinary cache, so a tile is only one more copy.
  - not TILE or (UNROLL and VW <= 4 and not is_cpu)
  # Registers, and the time to compile the unrolled filter. A GPU pays for each lane of a vector.
  - WX * WY <= 8 if is_cpu else VW <= 8 and WX * WY * VW <= 24
  - not UNROLL or k ** 3 * WX * WY * (1 if is_cpu else VW) <= (1400 if is_cpu else 4200)
global: [width / (VW * WX), height / WY, depth / WZ]
pad: true
args:
  - {name: volume, role: in, dtype: T, shape: [depth, height, width]}
  - {name: weights, role: in, dtype: T, shape: [k, k, k]}
  - {name: out, role: out, dtype: T, shape: [depth, height, width]}
  - name: scratch
    role: local
    dtype: float4
    shape:
      - (LOCAL_Y * WY + k - 1) * (LOCAL_X * WX + 2 * cdiv(k // 2, VW)) * VW / 4 if TILE else 1
  - {name: depth, dtype: int32, value: depth}
  - {name: height, dtype: int32, value: height}
  - {name: width, dtype: int32, value: width}
flops: 2 * k ** 3 * depth * height * width
