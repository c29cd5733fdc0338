// out = the transpose of matrix. A work item reads WY rows of one vector.
//   TILE = 0  It transposes blocks of VW x VW in its registers.
//   TILE = 1  The work group transposes its part in local memory, so that both its reads and its
//             writes run along rows, however narrow the vectors.
#include "vector.h"

#define TILE_ROWS (GROUP_Y * WY)
#define TILE_COLUMNS (GROUP_X * VW)

__kernel __attribute__((reqd_work_group_size(GROUP_X, GROUP_Y, 1)))
void transpose(const __global float *restrict matrix, __global float *restrict out,
               int rows, int columns)
{
    // Consecutive groups go along the rows of out, so that a cache line that two of them write is
    // whole before it leaves the cache.
    const uint group = get_group_id(1) * get_num_groups(0) + get_group_id(0);
    const uint down = get_num_groups(1);
    const int lx = get_local_id(0), x0 = group / down * TILE_COLUMNS + lx * VW;
    const int ly = get_local_id(1), y0 = group % down * TILE_ROWS + ly * WY;
    float block[WY][VW];
    UNROLLED(y, WY) {
        const __global float *p = matrix + (long)(y0 + y) * columns + x0;
        unpack(load_clipped(p, x0, y0 + y < rows ? columns : 0, ALIGNED_COLUMNS), block[y]);
    }

#if TILE
    // The spare column spreads each column of the tile over all memory banks.
    __local float tile[TILE_ROWS][TILE_COLUMNS + 1];
    UNROLLED(y, WY) UNROLLED(x, VW) tile[ly * WY + y][lx * VW + x] = block[y][x];
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED(i, WY) {
        const uint vector = (i * GROUP_Y + ly) * GROUP_X + lx;
        const int x = vector / (TILE_ROWS / VW), y = vector % (TILE_ROWS / VW) * VW;
        const int column = x0 - lx * VW + x, row = y0 - ly * WY + y;
        lanes v;
        UNROLLED(j, VW) v.lane[j] = tile[y + j][x];
        if (column < columns)
            store_clipped(v.vector, out + (long)column * rows + row, row, rows, ALIGNED_ROWS);
    }
#else
    UNROLLED(x, VW) if (x0 + x < columns) UNROLLED(i, WY / VW) {
        const int column = x0 + x, row = y0 + i * VW;
        lanes v;
        UNROLLED(j, VW) v.lane[j] = block[i * VW + j][x];
        store_clipped(v.vector, out + (long)column * rows + row, row, rows, ALIGNED_ROWS);
    }
#endif
}
