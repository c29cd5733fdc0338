// 2D correlation with a K x K filter and zeros beyond the edges.
//
// A work item computes WY rows of WX vectors. It loads each input row into registers once, and adds
// it to every one of its output rows that the filter reaches.
#include "vector.h"

#define R (K / 2)
#define HALO ((R + VW - 1) / VW)  // vectors to each side of the outputs
#define SPAN (WX + 2 * HALO)      // vectors in a row of inputs

// Every device has 64 KiB of constant memory, which GPUs read without a load instruction.
#if K * K * 4 <= 65536
#define WEIGHTS __constant
#else
#define WEIGHTS const __global
#endif

__kernel void conv2d(const __global float *restrict image, WEIGHTS float *restrict weights,
                     __global float *restrict out, int height, int width)
{
    const int x0 = get_global_id(0) * (WX * VW);
    const int y0 = get_global_id(1) * WY;
    if (x0 >= width || y0 >= height) return;
    image += (long)(y0 - R) * width + x0;
    out += (long)y0 * width + x0;

    floatv sum[WY][WX];
    UNROLLED(y, WY) UNROLLED(x, WX) sum[y][x] = 0;

#if UNROLL
#pragma unroll
#else
#pragma unroll 1
#endif
    for (int step = 0; step < WY + K - 1; step++, image += width) {
        // A row outside the image has length 0, so one comparison clips both axes.
        const int length = (uint)(y0 + step - R) < (uint)height ? width : 0;
        lanes row[SPAN];
        UNROLLED(x, SPAN) row[x].vector =
            load_clipped(image + (x - HALO) * VW, x0 + (x - HALO) * VW, length, ALIGNED);

        floatv window[WX][K];
        UNROLLED(x, WX) UNROLLED(dx, K) window[x][dx] = shifted(row, (HALO + x) * VW + dx - R);

        UNROLLED(y, WY) {
            const int dy = step - y;
            if (dy < 0 || dy >= K) continue;
            UNROLLED(dx, K) UNROLLED(x, WX) sum[y][x] += weights[dy * K + dx] * window[x][dx];
        }
    }

    UNROLLED(y, WY) if (y0 + y < height) UNROLLED(x, WX)
        store_clipped(sum[y][x], out + y * width + x * VW, x0 + x * VW, width, ALIGNED);
}
