// c = a b for row-major a (m x k) and b (k x n), summed in float.
//
// A work item computes WM rows of WN vectors of c in registers.
//   TILE_K = 0  It reads a and b from global memory, which suits CPUs and GPUs whose local memory
//               is no faster than their cache.
//   TILE_K > 0  The work group passes slices of a and b, TILE_K deep, through local memory.
#include "vector.h"

#define TILE_M (GROUP_M * WM)
#define TILE_N (GROUP_N * WN * VW)
#define GROUP (GROUP_M * GROUP_N)

// The vectors in a slice, and a work item's share of them.
#define A_VECTORS (TILE_M * TILE_K / VW)
#define B_VECTORS (TILE_N * TILE_K / VW)
#define SHARE(vectors) ((vectors + GROUP - 1) / GROUP)
#define FOR_SHARE(vectors) \
    UNROLLED(i, SHARE(vectors)) if (vectors % GROUP == 0 || item + i * GROUP < vectors)

__kernel __attribute__((reqd_work_group_size(GROUP_N, GROUP_M, 1)))
void gemm(const __global T *restrict a, const __global T *restrict b, __global T *restrict c,
          int m, int n, int k)
{
    floatv sum[WM][WN];
    UNROLLED(y, WM) UNROLLED(x, WN) sum[y][x] = 0;

#if TILE_K == 0
    const int row0 = get_global_id(1) * WM, column0 = get_global_id(0) * (WN * VW);
#define ROW(y) (row0 + (y))
#define COLUMN(x) (column0 + (x) * VW)
    if (row0 >= m || column0 >= n) return;

    // Rows beyond the edge repeat the last one, and are not stored.
    const __global T *a_row[WM];
    UNROLLED(y, WM) a_row[y] = a + (long)min(ROW(y), m - 1) * k;

#define MULTIPLY(b_vector)                                                  \
    for (int p = 0; p < k; p++, b += n) {                                   \
        floatv right[WN];                                                   \
        UNROLLED(x, WN) right[x] = b_vector;                                \
        UNROLLED(y, WM) {                                                   \
            const float left = GET(a_row[y], p);                            \
            UNROLLED(x, WN) sum[y][x] += left * right[x];                   \
        }                                                                   \
    }
    if (COLUMN(WN) <= n) MULTIPLY(load(b + COLUMN(x), ALIGNED_N))
    else MULTIPLY(load_clipped(b + COLUMN(x), COLUMN(x), n, ALIGNED_N))

#else
    // Two of each slice: one is filled while the other is read, which saves a barrier. The slice
    // of a is transposed, with a spare vector in each row against bank conflicts.
    __local floatv a_slice[2][TILE_K][TILE_M / VW + 1];
    __local floatv b_slice[2][TILE_K][TILE_N / VW];

    const uint item = get_local_id(1) * GROUP_N + get_local_id(0);
#if SWZ
    const int lx = item / 32 % (GROUP_N / 8) * 8 + item % 16 / 2;
    const int ly = item / 32 / (GROUP_N / 8) * 4 + item % 32 / 16 * 2 + item % 2;
#else
    const int lx = get_local_id(0), ly = get_local_id(1);
#endif
    const int row0 = get_group_id(1) * TILE_M, column0 = get_group_id(0) * TILE_N;
    // Neighbouring items take neighbouring vectors, so that their reads hit different banks.
#define ROW(y) (row0 + ((y) / VW * GROUP_M + ly) * VW + (y) % VW)
#define COLUMN(x) (column0 + ((x) * GROUP_N + lx) * VW)

    // Where in its slice the item's i-th vector lies.
#define A_Y ((item + i * GROUP) / (TILE_K / VW))
#define A_P ((item + i * GROUP) % (TILE_K / VW) * VW)
#define B_P ((item + i * GROUP) / (TILE_N / VW))
#define B_X ((item + i * GROUP) % (TILE_N / VW))

    const __global T *a_from[SHARE(A_VECTORS)], *b_from[SHARE(B_VECTORS)];
    FOR_SHARE(A_VECTORS) a_from[i] = a + (long)min(row0 + (int)A_Y, m - 1) * k + A_P;
    FOR_SHARE(B_VECTORS) b_from[i] = b + (long)B_P * n + column0 + B_X * VW;

    lanes a_next[SHARE(A_VECTORS)];
    floatv b_next[SHARE(B_VECTORS)];
#define FETCH(p0)                                                                               \
    FOR_SHARE(A_VECTORS) {                                                                      \
        a_next[i].vector = load_clipped(a_from[i], p0 + A_P, k, ALIGNED_K);                     \
        a_from[i] += TILE_K;                                                                    \
    }                                                                                           \
    FOR_SHARE(B_VECTORS) {                                                                      \
        b_next[i] = load_clipped(b_from[i], column0 + B_X * VW, p0 + (int)B_P < k ? n : 0, ALIGNED_N); \
        b_from[i] += (long)TILE_K * n;                                                          \
    }
#define PUT(side)                                                                               \
    FOR_SHARE(A_VECTORS) UNROLLED(lane, VW)                                                     \
        ((__local float *)a_slice[side][A_P + lane])[A_Y] = a_next[i].lane[lane];               \
    FOR_SHARE(B_VECTORS) b_slice[side][B_P][B_X] = b_next[i];                                   \
    barrier(CLK_LOCAL_MEM_FENCE)

    lanes left[2][WM / VW];
    floatv right[2][WN];
#define READ(side, p)                                                                           \
    UNROLLED(y, WM / VW) left[(p) % 2][y].vector = a_slice[side][p][y * GROUP_M + ly];          \
    UNROLLED(x, WN) right[(p) % 2][x] = b_slice[side][p][x * GROUP_N + lx]

    FETCH(0);
    PUT(0);
    READ(0, 0);
    // Every load is issued ahead of its use, so that arithmetic hides the wait: global memory by
    // one slice, and local memory by one step.
    for (int next = TILE_K, side = 0; next < k + TILE_K; next += TILE_K) {
        FETCH(next);
        UNROLLED(p, TILE_K) {
            if (p == TILE_K - 1) {
                side ^= 1;
                PUT(side);
            }
            READ(side, (p + 1) % TILE_K);
            UNROLLED(y, WM) UNROLLED(x, WN)
                sum[y][x] += left[p % 2][y / VW].lane[y % VW] * right[p % 2][x];
        }
    }
#endif

    UNROLLED(y, WM) if (ROW(y) < m) UNROLLED(x, WN)
        store_clipped(sum[y][x], c + (long)ROW(y) * n + COLUMN(x), COLUMN(x), n, ALIGNED_N);
}
