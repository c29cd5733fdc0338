// The running sum of x, in three launches: the sum of each block, the running sum of those, and the
// running sum of each block on top of it. No work group waits for another, which OpenCL does not allow.

#ifdef T_IS_float
#define NUMBER float
#else
#define NUMBER uint  // a sum of signed integers must wrap too
#endif
#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

// A run of VW numbers moves in pieces of 16 bytes, as far as malloc aligns a buffer over host memory.
typedef JOIN(NUMBER, 4) piece;

// With zeros from element `count` on.
static inline void load_run(NUMBER *run, const __global NUMBER *x, long at, long count)
{
    if (at + VW > count) {
        UNROLLED(i, VW) run[i] = at + i < count ? x[at + i] : 0;
        return;
    }
    UNROLLED(i, VW / 4) {
        const piece p = ((const __global piece *)(x + at))[i];
        run[4 * i] = p.x, run[4 * i + 1] = p.y, run[4 * i + 2] = p.z, run[4 * i + 3] = p.w;
    }
}

static inline void store_run(const NUMBER *run, __global NUMBER *out, long at, long count)
{
    if (at + VW > count) {
        UNROLLED(i, VW) if (at + i < count) out[at + i] = run[i];
        return;
    }
    UNROLLED(i, VW / 4)
        ((__global piece *)(out + at))[i] = (piece)(run[4 * i], run[4 * i + 1], run[4 * i + 2], run[4 * i + 3]);
}

__kernel void add_up(const __global NUMBER *restrict x, __global NUMBER *restrict sums,
                     __local NUMBER *tile, long n, long block)
{
    const int item = get_local_id(0), group = get_local_size(0);
    const long count = min(n - (long)get_group_id(0) * block, block);
    x += get_group_id(0) * block;
    NUMBER run[VW], lanes[VW], total = 0;
    UNROLLED(i, VW) lanes[i] = 0;
#pragma unroll 4
    for (long at = item * VW; at < count; at += group * VW) {
        load_run(run, x, at, count);
        UNROLLED(i, VW) lanes[i] += run[i];
    }
    UNROLLED(i, VW) total += lanes[i];
    tile[item] = total;

    // Fold the upper half onto the lower. Rounding up lets the group have any size.
    for (int left = group; left > 1; left = (left + 1) / 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < left / 2) tile[item] += tile[item + (left + 1) / 2];
    }
    if (item == 0) sums[get_group_id(0)] = tile[0];
}

// `before` has the running sum of the blocks, and may be NULL for one block. `out` may be `x`.
__kernel void run_through(const __global NUMBER *x, __global NUMBER *out, const __global NUMBER *before,
                          __local NUMBER *tile, long n, long block)
{
    const int item = get_local_id(0), group = get_local_size(0);
    const long count = min(n - (long)get_group_id(0) * block, block);
    x += get_group_id(0) * block;
    out += get_group_id(0) * block;
    const NUMBER start = get_group_id(0) ? before[get_group_id(0) - 1] : 0;
    NUMBER run[VW], next[VW], carry = 0;
    load_run(next, x, item * VW, count);
    for (long first = 0; first < count; first += group * VW) {
        const long at = first + item * VW;
        UNROLLED(i, VW) run[i] = next[i] + (i ? run[i - 1] : 0);
        load_run(next, x, at + group * VW, count);  // it arrives while the group is at its barriers

        // Each round doubles the reach of a sum. The halves of the tile take turns.
        int side = 0;
        NUMBER sum = run[VW - 1];
        tile[item] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int reach = 1; reach < group; reach *= 2) {
            if (item >= reach) sum += tile[side + item - reach];
            side = group - side;
            tile[side + item] = sum;
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        const NUMBER earlier = carry + (item ? tile[side + item - 1] : 0);
        carry += tile[side + group - 1];
        barrier(CLK_LOCAL_MEM_FENCE);

        UNROLLED(i, VW) run[i] = start + (earlier + run[i]);
        store_run(run, out, at, count);
    }
}
