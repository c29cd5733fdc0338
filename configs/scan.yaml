description: Running sum of an array, in three steps
source: ../kernels/scan.cl
reference: ../kernels/scan.py:reference
types:
  T: [float32, int32]
sizes:
  - {n: 16777216}
params:
  VW: [4, 8, 16]                                   # numbers in a work item's run
  BLOCK: [4096, 1024, 2048, 8192, 16384, 65536]    # numbers per work group
  LOCAL_X: [64, 1, 32, 128, 256, 512]              # each step has its own
constraints:
  - is_cpu or LOCAL_X >= 32
args:
  - {name: x, role: in, dtype: T, shape: [n]}
  - {name: out, role: out, dtype: T, shape: [n]}
  - {name: sums, role: scratch, dtype: T, shape: [n / BLOCK]}
  - {name: nothing, value: null}
  - {name: tile, role: local, dtype: T, shape: [2 * LOCAL_X]}
  - {name: n, dtype: int64, value: n}
  - {name: block, dtype: int64, value: BLOCK}
  - {name: blocks, dtype: int64, value: ceil(n / BLOCK)}
steps:
  - when: n > BLOCK
    steps:
      - kernel: add_up
        args: [x, sums, tile, n, block]
        global: [ceil(n / BLOCK) * LOCAL_X]
      - name: of_sums
        kernel: run_through
        args: [sums, sums, nothing, tile, blocks, blocks]
        global: [LOCAL_X]
  - name: of_blocks
    kernel: run_through
    args: [x, out, sums, tile, n, block]
    global: [ceil(n / BLOCK) * LOCAL_X]
flops: n
