description: 3x3x3 convolution layer over a batch and channels, as torch's conv3d with padding=1
source: ../kernels/conv3d_layer.cl
kernel: conv3d_layer
reference: ../kernels/conv3d_layer.py:reference
sizes:
  - {batch: 2, in_channels: 16, out_channels: 16, depth: 32, height: 32, width: 32}
params:
  VW: [1, 2, 4, 8, 16]    # vector width
  WY: [1, 2, 4, 8]        # rows per work item
  WC: [1, 2, 4, 8, 16]    # output channels per work item
  STAGE: [0, 4, 16]       # input channels whose weights are in local memory at a time
  UNROLL: [0, 1]          # unroll the loop over the filter's planes
  GROUP: [64, 128, 256]
defines:
  ALIGNED: 1 if width % VW == 0 else 0
constraints:
  # Registers. A GPU pays for each lane of a vector.
  - WC * WY <= 16 if is_cpu else VW <= 4 and WY * VW <= 16 and WC * WY * VW <= 64
  # A CPU's local memory is its ordinary cache, so staging is only one more copy.
  - STAGE == 0 or (WC >= 4 and not is_cpu)
  - GROUP == 64 or not is_cpu  # it makes no difference there
  - STAGE * 27 * WC * 4 <= local_mem_size
global: ["cdiv(width, VW) * cdiv(height, WY) * depth", out_channels / WC, batch]
local: [GROUP, 1, 1]
pad: true
args:
  - {name: volume, role: in, dtype: float32, shape: [batch, in_channels, depth, height, width]}
  - {name: weights, role: in, dtype: float32, shape: [out_channels, in_channels, 3, 3, 3]}
  - {name: out, role: out, dtype: float32, shape: [batch, out_channels, depth, height, width]}
  - {name: in_channels, dtype: int32, value: in_channels}
  - {name: out_channels, dtype: int32, value: out_channels}
  - {name: depth, dtype: int32, value: depth}
  - {name: height, dtype: int32, value: height}
  - {name: width, dtype: int32, value: width}
flops: 2 * 27 * batch * in_channels * out_channels * depth * height * width
