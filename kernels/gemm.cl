// c = a b for row-major a (m x k) and b (k x n), summed in float.
//
// A work item computes WM rows of WN vectors of c in registers.
//   TILE_K = 0  It reads a and b from global memory, which suits CPUs and GPUs whose local memory
//               is no faster than their cache.
//   TILE_K > 0  The work group passes slices of a and b, TILE_K deep, through local memory.
//   SPLIT > 1   For a c too small to fill a GPU. So many work items share each part of c, take turns
//               along k, TILE_K at a time, and add up their sums through local memory.
#include "vector.h"

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP_N, GROUP_M, SPLIT)))

#if SPLIT > 1

#define LAYER (GROUP_M * GROUP_N)
#define TILE_N (GROUP_N * WN * VW)
// The rows of each item that are added up at once, within 16 KiB where that can be.
#define FITTING (4096 / (LAYER * SPLIT * WN * VW))
#define ROWS (FITTING < 1 ? 1 : FITTING < WM ? FITTING : WM)
#define SUMS (ROWS * GROUP_M * TILE_N)

#define COLUMN(x) (column0 + ((x) * GROUP_N + lx) * VW)
// An aligned vector beyond the edge repeats the last one, and is not stored.
#define RIGHT(row, x)                                                \
    (ALIGNED_N ? load((row) + min(COLUMN(x), n - VW), true)          \
               : load_clipped((row) + COLUMN(x), COLUMN(x), n, false))
#define FETCH(side)                                                                     \
    UNROLLED(j, TILE_K) UNROLLED(x, WN) right[side][j][x] = RIGHT(b_from + j * pitch, x); \
    UNROLLED(y, WM) UNROLLED(j, TILE_K / VW)                                            \
        unpack(load(a_row[y] + p + j * VW, ALIGNED_K), left[side][y] + j * VW);         \
    b_from += SPLIT * TILE_K * pitch

KERNEL void gemm(const __global T *restrict a, const __global T *restrict b,
                 __global T *restrict c, int m, int n, int k)
{
    __local floatv parts[SPLIT][ROWS][GROUP_M][TILE_N / VW];
    const int lx = get_local_id(0), ly = get_local_id(1), turn = get_local_id(2);
    const int row0 = get_group_id(1) * (GROUP_M * WM), column0 = get_group_id(0) * TILE_N;
    const long pitch = n;

    // Rows beyond the edge repeat the last one, and are not stored.
    const __global T *a_row[WM];
    UNROLLED(y, WM) a_row[y] = a + (long)min(row0 + y * GROUP_M + ly, m - 1) * k;

    float left[2][WM][TILE_K];
    floatv right[2][TILE_K][WN], sum[WM][WN];
    UNROLLED(y, WM) UNROLLED(x, WN) sum[y][x] = 0;

    // One side is fetched while the other is multiplied, as few work items are there to hide the wait.
    const uint whole = k / TILE_K * TILE_K;
    uint p = turn * TILE_K;
    const __global T *b_from = b + p * pitch;
    if (p < whole) { FETCH(0); }
    while (p < whole)
        UNROLLED(side, 2) if (p < whole) {
            p += SPLIT * TILE_K;
            if (p < whole) { FETCH(1 - side); }
            UNROLLED(j, TILE_K) UNROLLED(y, WM) UNROLLED(x, WN)
                sum[y][x] += left[side][y][j] * right[side][j][x];
        }
    for (p = whole + turn; p < k; p += SPLIT)
        UNROLLED(x, WN) {
            const floatv last = RIGHT(b + p * pitch, x);
            UNROLLED(y, WM) sum[y][x] += GET(a_row[y], p) * last;
        }

    UNROLLED(pass, WM / ROWS) {
        if (pass) barrier(CLK_LOCAL_MEM_FENCE);
        UNROLLED(y, ROWS) UNROLLED(x, WN)
            parts[turn][y][ly][x * GROUP_N + lx] = sum[pass * ROWS + y][x];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = turn * LAYER + ly * GROUP_N + lx; at < SUMS; at += LAYER * SPLIT) {
            float total = 0;
            UNROLLED(part, SPLIT) total += ((const __local float *)parts)[part * SUMS + at];
            const int row = row0 + pass * ROWS * GROUP_M + at / TILE_N, column = column0 + at % TILE_N;
            if (row < m && column < n) SET(c, row * pitch + column, total);
        }
    }
}

#elif TILE_K == 0

KERNEL void gemm(const __global T *restrict a, const __global T *restrict b,
                 __global T *restrict c, int m, int n, int k)
{
    const int row0 = get_global_id(1) * WM, column0 = get_global_id(0) * (WN * VW);
    if (row0 >= m || column0 >= n) return;
    const int columns = n - column0;
    b += column0;
    c += (long)row0 * n + column0;

    // Rows beyond the edge repeat the last one, and are not stored.
    const __global T *a_row[WM];
    UNROLLED(y, WM) a_row[y] = a + (long)min(row0 + y, m - 1) * k;

    floatv sum[WM][WN];
    UNROLLED(y, WM) UNROLLED(x, WN) sum[y][x] = 0;

#define MULTIPLY(end, vector_of_b)                        \
    for (; p < end; p++, b += n) {                        \
        floatv right[WN];                                 \
        UNROLLED(x, WN) right[x] = vector_of_b;           \
        UNROLLED(y, WM) {                                 \
            const float left = GET(a_row[y], p);          \
            UNROLLED(x, WN) sum[y][x] += left * right[x]; \
        }                                                 \
    }
    // Lanes beyond the right edge read on into the next rows, and are not stored. So only the rows
    // at the very end of b pay for checks.
    const int unchecked = columns >= WN * VW ? k : k - 1 - (WN * VW - columns - 1) / n;
    int p = 0;
    MULTIPLY(unchecked, load(b + x * VW, ALIGNED_N))
    MULTIPLY(k, load_clipped(b + x * VW, x * VW, columns, ALIGNED_N))

    UNROLLED(y, WM) if (row0 + y < m) UNROLLED(x, WN)
        store_clipped(sum[y][x], c + (long)y * n + x * VW, x * VW, columns, ALIGNED_N);
}

#else

#define TILE_M (GROUP_M * WM)
#define TILE_N (GROUP_N * WN * VW)
#define GROUP (GROUP_M * GROUP_N)

// The vectors in a slice, a loop over a work item's share of them, and where the i-th of it lies.
#define A_VECTORS (TILE_M * TILE_K / VW)
#define B_VECTORS (TILE_N * TILE_K / VW)
#define SHARE(vectors) ((vectors + GROUP - 1) / GROUP)
#define FOR_SHARE(vectors) \
    UNROLLED(i, SHARE(vectors)) if (vectors % GROUP == 0 || item + i * GROUP < vectors)
#define A_ROW (int)((item + i * GROUP) / (TILE_K / VW))
#define A_COLUMN (int)((item + i * GROUP) % (TILE_K / VW) * VW)
#define B_ROW (int)((item + i * GROUP) / (TILE_N / VW))
#define B_COLUMN (int)((item + i * GROUP) % (TILE_N / VW) * VW)

// From global memory to registers: the item's share of the slices that start at depth p.
#define FETCH(p)                                                                    \
    FOR_SHARE(A_VECTORS) {                                                          \
        unpack(load_clipped(a_from[i], p + A_COLUMN, k, ALIGNED_K), a_next[i]);     \
        a_from[i] += TILE_K;                                                        \
    }                                                                               \
    FOR_SHARE(B_VECTORS) {                                                          \
        const int length = p + B_ROW < k ? n : 0;                                   \
        b_next[i] = load_clipped(b_from[i], column0 + B_COLUMN, length, ALIGNED_N); \
        b_from[i] += (long)TILE_K * n;                                              \
    }

// From those registers to local memory.
#define PUT(side)                                                             \
    FOR_SHARE(A_VECTORS) UNROLLED(j, VW)                                      \
        ((__local float *)a_slice[side][A_COLUMN + j])[A_ROW] = a_next[i][j]; \
    FOR_SHARE(B_VECTORS) b_slice[side][B_ROW][B_COLUMN / VW] = b_next[i];     \
    barrier(CLK_LOCAL_MEM_FENCE)

// From local memory to registers: the factors of step p. Neighbouring items take neighbouring
// vectors, so that their reads hit different banks.
#define READ(side, p)                                                                        \
    UNROLLED(y, WM / VW) unpack(a_slice[side][p][y * GROUP_M + ly], left[(p) % 2] + y * VW); \
    UNROLLED(x, WN) right[(p) % 2][x] = b_slice[side][p][x * GROUP_N + lx]

KERNEL void gemm(const __global T *restrict a, const __global T *restrict b,
                 __global T *restrict c, int m, int n, int k)
{
    // Two of each slice: one is filled while the other is read, which saves a barrier. The slice
    // of a is transposed, with a spare vector in each row against bank conflicts.
    __local floatv a_slice[2][TILE_K][TILE_M / VW + 1];
    __local floatv b_slice[2][TILE_K][TILE_N / VW];

    // Each run of 32 items covers 8 x 4 places, in a zigzag: that shape reads the fewest distinct
    // vectors from local memory.
    const uint item = get_local_id(1) * GROUP_N + get_local_id(0), run = item / 32;
    const int lx = run % (GROUP_N / 8) * 8 + item % 16 / 2;
    const int ly = run / (GROUP_N / 8) * 4 + item % 32 / 16 * 2 + item % 2;
    const int row0 = get_group_id(1) * TILE_M, column0 = get_group_id(0) * TILE_N;

    // Rows beyond the edge repeat the last one, and are not stored.
    const __global T *a_from[SHARE(A_VECTORS)], *b_from[SHARE(B_VECTORS)];
    FOR_SHARE(A_VECTORS) a_from[i] = a + (long)min(row0 + A_ROW, m - 1) * k + A_COLUMN;
    FOR_SHARE(B_VECTORS) b_from[i] = b + (long)B_ROW * n + column0 + B_COLUMN;

    float a_next[SHARE(A_VECTORS)][VW], left[2][WM];
    floatv b_next[SHARE(B_VECTORS)], right[2][WN], sum[WM][WN];
    UNROLLED(y, WM) UNROLLED(x, WN) sum[y][x] = 0;

    // Every load is issued ahead of its use, so that arithmetic hides the wait: global memory by a
    // slice, and local memory by a step. FETCH sits at the end of the loop, from where the compiler
    // cannot move it down to its use to save registers.
    FETCH(0);
    PUT(0);
    READ(0, 0);
    FETCH(TILE_K);
    for (int start = 0, side = 0; start < k; start += TILE_K) {
        UNROLLED(p, TILE_K) {
            if (p < TILE_K - 1) {
                READ(side, p + 1);
            } else {
                side ^= 1;
                PUT(side);
                READ(side, 0);
                FETCH(start + 2 * TILE_K);
            }
            UNROLLED(y, WM) UNROLLED(x, WN) sum[y][x] += left[p % 2][y] * right[p % 2][x];
        }
    }

    UNROLLED(y, WM) UNROLLED(x, WN) {
        const int row = row0 + (y / VW * GROUP_M + ly) * VW + y % VW;
        const int column = column0 + (x * GROUP_N + lx) * VW;
        if (row < m) store_clipped(sum[y][x], c + (long)row * n + column, column, n, ALIGNED_N);
    }
}

#endif
