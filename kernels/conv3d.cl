// 3D correlation with a K x K x K filter and zeros beyond the edges.
//
// A work item computes WX vectors of VW outputs along x, in WY rows of WZ planes.
//   UNROLL = 0  Plain loops over the filter: every tap loads its own input.
//   UNROLL = 1  The item walks along z. It loads its part of each input plane into registers once,
//               and adds it to the K output planes that it touches.
//   TILE = 1    The work group first copies each input plane to local memory.
#include "stencil.h"

#define ROWS (WY + K - 1)
#define FOR_BLOCK UNROLLED(y, WY) UNROLLED(x, WX)  // the item's vectors in a plane

// Positions count from the item's first output. A row outside the volume has length 0, so one
// comparison clips several axes.
#define AT(array, z, y, x) (array + (z) * plane + (y) * width + (x))
#define INSIDE(z) ((uint)(z0 + (z)) < (uint)depth)
#define LENGTH(y) ((uint)(y0 + (y)) < (uint)height ? width : 0)
#define INPUT(z, y, x, aligned) \
    load_clipped(AT(volume, z, y, x), x0 + (x), INSIDE(z) ? LENGTH(y) : 0, aligned)
#define OUTPUT(v, z, y, x) store_clipped(v, AT(out, z, y, x), x0 + (x), LENGTH(y), ALIGNED)
#define WEIGHT(dz, dy, dx) weight_at(weights, ((dz) * K + (dy)) * K + (dx), K * K * K)

__kernel void conv3d(const __global T *restrict volume, const __global T *restrict weights,
                     __global T *restrict out, __local float4 *scratch,
                     int depth, int height, int width)
{
    const int x0 = get_global_id(0) * (WX * VW);
    const int y0 = get_global_id(1) * WY;
    // The walk's groups are one item deep, and the group's id shows the compiler that all items
    // take the same branches.
    const int z0 = (UNROLL ? get_group_id(2) : get_global_id(2)) * WZ;
    // With a tile, items beyond the edge stay to help with the copy and to meet the barriers.
    if (!TILE && (x0 >= width || y0 >= height || z0 >= depth)) return;
    const int planes = min(WZ, depth - z0);
    const long plane = (long)height * width;
    volume += z0 * plane + (long)y0 * width + x0;
    out += z0 * plane + (long)y0 * width + x0;

#if !UNROLL
    for (int z = 0; z < planes; z++) {
        floatv sum[WY][WX];
        FOR_BLOCK sum[y][x] = 0;
        for (int dz = 0; dz < K; dz++)
            for (int dy = 0; dy < K; dy++)
                for (int dx = 0; dx < K; dx++) {
                    const float weight = WEIGHT(dz, dy, dx);
                    FOR_BLOCK
                        sum[y][x] += weight * INPUT(z + dz - R, y + dy - R, x * VW + dx - R, false);
                }
        FOR_BLOCK OUTPUT(sum[y][x], z, y, x * VW);
    }
#else
    // sum[dz] belongs to the output plane that has met the filter's planes 0 to dz.
    floatv sum[K][WY][WX];
    UNROLLED(dz, K) FOR_BLOCK sum[dz][y][x] = 0;
    lanes rows[ROWS][SPAN];
    UNROLLED(y, ROWS) clear_row(rows[y]);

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
        UNROLLED(y, ROWS) UNROLLED(x, SPAN)
            rows[y][x].vector = tile[(ly * WY + y) * pitch + lx * WX + x];
#else
        UNROLLED(y, ROWS)
            load_row(rows[y], AT(volume, z, y - R, 0), x0, INSIDE(z) ? LENGTH(y - R) : 0);
#endif
        floatv window[ROWS][WX][K];
        UNROLLED(y, ROWS) UNROLLED(x, WX) UNROLLED(dx, K)
            window[y][x][dx] = tap_inputs(rows[y], x, dx);

        // Last filter plane first, so that each sum moves up into a place that is already free.
        UNROLLED(back, K) {
            const int dz = K - 1 - back;
            const bool wanted = step >= dz && step - dz < planes;
#define MOVE_UP FOR_BLOCK sum[dz][y][x] = dz ? sum[dz - 1][y][x] : (floatv)0
#define STORE_IF_DONE if (dz == K - 1) FOR_BLOCK OUTPUT(sum[dz][y][x], z - R, y, x * VW)
            // Two whole branches, because then the move merges into the first multiply-add.
            if (!INSIDE(z)) {
                if (!wanted) continue;
                MOVE_UP;
                STORE_IF_DONE;
            } else if (wanted) {
                MOVE_UP;
                UNROLLED(dy, K) UNROLLED(dx, K) {
                    const float weight = WEIGHT(dz, dy, dx);
                    FOR_BLOCK sum[dz][y][x] += weight * window[y + dy][x][dx];
                }
                STORE_IF_DONE;
            }
        }
    }
#endif
}
