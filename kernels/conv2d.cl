// 2D correlation with a K x K filter and zeros beyond the edges.
//
// A work item computes WY rows of WX vectors. It loads each input row into registers once, and adds
// it to every one of its output rows that the filter reaches.
#include "stencil.h"

// `image` points at the input R rows above the item's first output, which is at x0, y0.
INLINE void correlate(floatv sum[WY][WX], const __global float *image,
                      const __global float *weights, int x0, int y0, int height, int width,
                      bool near_edge)
{
    lanes row[SPAN];
    clear_row(row);
#if UNROLL
    float filter[K][K];
#pragma unroll
#else
#pragma unroll 1
#endif
    for (int step = 0; step < WY + K - 1; step++, image += width) {
        const bool inside = !near_edge || (uint)(y0 + step - R) < (uint)height;
#if UNROLL
        // No branch around a row outside the image, so that the loads of several rows overlap.
        clear_row(row);
        if (step < K) UNROLLED(dx, K) filter[step][dx] = weight_at(weights, step * K + dx, K * K);
#define WEIGHT(dy, dx) filter[dy][dx]
#else
        if (!inside) continue;
#define WEIGHT(dy, dx) weights[(dy) * K + (dx)]
#endif
        if (near_edge) load_row(row, image, x0, inside ? width : 0);
        else UNROLLED(i, SPAN) row[i].vector = load(image + (i - HALO) * VW, ALIGNED);

        floatv window[WX][K];
        UNROLLED(x, WX) UNROLLED(dx, K) window[x][dx] = tap_inputs(row, x, dx);
        UNROLLED(y, WY) {
            const int dy = step - y;
            if (dy < 0 || dy >= K) continue;
            UNROLLED(dx, K) UNROLLED(x, WX) sum[y][x] += WEIGHT(dy, dx) * window[x][dx];
        }
    }
}

__kernel void conv2d(const __global float *restrict image, const __global float *restrict weights,
                     __global float *restrict out, int height, int width)
{
    const int x0 = get_global_id(0) * (WX * VW);
    const int y0 = get_global_id(1) * WY;
    if (x0 >= width || y0 >= height) return;
    image += (long)(y0 - R) * width + x0;
    out += (long)y0 * width + x0;

    floatv sum[WY][WX];
    UNROLLED(y, WY) UNROLLED(x, WX) sum[y][x] = 0;

    // Work groups away from the edges run a copy of the code that has no checks. The whole group
    // decides, because items of a GPU that disagree run both copies.
    const int left = x0 - get_local_id(0) * (WX * VW), right = left + get_local_size(0) * (WX * VW);
    const int top = y0 - get_local_id(1) * WY, bottom = top + get_local_size(1) * WY;
    if (left >= HALO * VW && right + HALO * VW <= width && top >= R && bottom + R <= height)
        correlate(sum, image, weights, x0, y0, height, width, false);
    else
        correlate(sum, image, weights, x0, y0, height, width, true);

    UNROLLED(y, WY) if (y0 + y < height) UNROLLED(x, WX)
        store_clipped(sum[y][x], out + y * width + x * VW, x0 + x * VW, width, ALIGNED);
}
