// 3D correlation with a K x K x K filter and zeros beyond the edges.
//
// A work item computes WX vectors of VW outputs along x, in WY rows of WZ planes.
//   UNROLL = 0  Plain loops over the filter: every tap loads its own input.
//   UNROLL = 1  The item walks along z. It loads its part of each input plane into registers once,
//               and adds it to the K output planes that it touches.
//   TILE = 1    The work group first copies each input plane to local memory.
#include "vector.h"

#define R (K / 2)
#define HALO ((R + VW - 1) / VW)  // vectors to each side of the outputs
#define SPAN (WX + 2 * HALO)      // vectors in a row of inputs
#define ROWS (WY + K - 1)

// Every device has 64 KiB of constant memory, which GPUs read without a load instruction.
#if K * K * K * 4 <= 65536
#define WEIGHTS __constant
#else
#define WEIGHTS const __global
#endif

INLINE float weight_at(WEIGHTS T *weights, int i)
{
#if UNROLL && !defined(T_IS_half) && !NOPAIR
    // Read in pairs, the weights take half as many instructions. The last has no partner.
    if (i < K * K * K - 1) {
        const float2 pair = ((WEIGHTS float2 *)weights)[i / 2];
        return i % 2 ? pair.y : pair.x;
    }
#endif
    return GET(weights, i);
}

__kernel void conv3d(const __global T *restrict volume, WEIGHTS T *restrict weights,
                     __global T *restrict out, __local float4 *scratch,
                     int depth, int height, int width)
{
    const int x0 = get_global_id(0) * (WX * VW);
    const int y0 = get_global_id(1) * WY;
    // The walk needs groups that are one item deep. The group's id also shows the compiler that all
    // items take the same branches, so it keeps one copy of the weights for all of them.
    const int z0 = (UNROLL ? get_group_id(2) : get_global_id(2)) * WZ;
    const int planes = min(WZ, depth - z0);
    const long plane = (long)height * width;
    volume += z0 * plane + (long)y0 * width + x0;
    out += z0 * plane + (long)y0 * width + x0;

// Positions count from the item's first output. A row outside the volume has length 0, so one
// comparison clips all three axes.
#define AT(array, z, y, x) (array + (z) * plane + (y) * width + (x))
#define LENGTH(z, y) ((uint)(z0 + (z)) < (uint)depth && (uint)(y0 + (y)) < (uint)height ? width : 0)
#define INPUT(z, y, x, aligned) load_clipped(AT(volume, z, y, x), x0 + (x), LENGTH(z, y), aligned)
#define OUTPUT(v, z, y, x) \
    store_clipped(v, AT(out, z, y, x), x0 + (x), y0 + (y) < height ? width : 0, ALIGNED)

#if !UNROLL
    if (x0 >= width || y0 >= height) return;
    for (int z = 0; z < planes; z++) {
        floatv sum[WY][WX];
        UNROLLED(y, WY) UNROLLED(x, WX) sum[y][x] = 0;
        for (int dz = 0; dz < K; dz++)
            for (int dy = 0; dy < K; dy++)
                for (int dx = 0; dx < K; dx++) {
                    const float weight = weight_at(weights, (dz * K + dy) * K + dx);
                    UNROLLED(y, WY) UNROLLED(x, WX)
                        sum[y][x] += weight * INPUT(z + dz - R, y + dy - R, x * VW + dx - R, false);
                }
        UNROLLED(y, WY) UNROLLED(x, WX) OUTPUT(sum[y][x], z, y, x * VW);
    }
#else
    // sum[dz] belongs to the output plane that has met the filter's planes 0 to dz.
    floatv sum[K][WY][WX];
    UNROLLED(dz, K) UNROLLED(y, WY) UNROLLED(x, WX) sum[dz][y][x] = 0;

#pragma unroll 1
    for (int step = 0; step < planes + K - 1; step++) {
        const int z = step - R;
#if TILE
        __local floatv *tile = (__local floatv *)scratch;
        const int lx = get_local_id(0), nx = get_local_size(0), pitch = nx * WX + 2 * HALO;
        const int ly = get_local_id(1), ny = get_local_size(1);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int y = ly; y < ny * WY + K - 1; y += ny)
            for (int x = lx; x < pitch; x += nx)
                tile[y * pitch + x] = INPUT(z, y - ly * WY - R, (x - lx * WX - HALO) * VW, ALIGNED);
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        floatv window[ROWS][WX][K];
        UNROLLED(y, ROWS) {
            lanes row[SPAN];
#if TILE
            UNROLLED(x, SPAN) row[x].vector = tile[(ly * WY + y) * pitch + lx * WX + x];
#else
            UNROLLED(x, SPAN) row[x].vector = INPUT(z, y - R, (x - HALO) * VW, ALIGNED);
#endif
            UNROLLED(x, WX) UNROLLED(dx, K)
                window[y][x][dx] = shifted(row, (HALO + x) * VW + dx - R);
        }

        // Last filter plane first, so that each sum moves up into a place that is already free.
        UNROLLED(back, K) {
            const int dz = K - 1 - back;
            if (step < dz || step - dz >= planes) continue;
            UNROLLED(y, WY) UNROLLED(x, WX) sum[dz][y][x] = dz ? sum[dz - 1][y][x] : (floatv)0;
            UNROLLED(dy, K) UNROLLED(dx, K) {
                const float weight = weight_at(weights, (dz * K + dy) * K + dx);
                UNROLLED(y, WY) UNROLLED(x, WX) sum[dz][y][x] += weight * window[y + dy][x][dx];
            }
            if (dz == K - 1)
                UNROLLED(y, WY) UNROLLED(x, WX) OUTPUT(sum[dz][y][x], z - R, y, x * VW);
        }
    }
#endif
}
