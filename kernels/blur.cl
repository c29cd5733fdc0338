// A separable filter of K taps, with zeros beyond the edges: along each row, then down each column.
//
// The two steps share no param, so they are searched side by side.
#define UNROLL 1
#include "stencil.h"

// A work item computes WX vectors of a row.
__kernel void along_x(const __global float *restrict image, const __global float *restrict weights,
                      __global float *restrict rows, int height, int width)
{
    const int x0 = get_global_id(0) * (WX * VW), y = get_global_id(1);
    if (x0 >= width || y >= height) return;
    const long at = (long)y * width + x0;
    lanes row[SPAN];
    clear_row(row);
    load_row(row, image + at, x0, width);
    UNROLLED(x, WX) {
        floatv sum = 0;
        UNROLLED(dx, K) sum += weights[dx] * tap_inputs(row, x, dx);
        store_clipped(sum, rows + at + x * VW, x0 + x * VW, width, ALIGNED);
    }
}

#if COLUMNS == 1
typedef float columns;
#else
// Declared with less alignment, a vector can lie wherever a row puts it.
typedef JOIN(float, COLUMNS) any_columns;
typedef any_columns columns IN_BUFFER(COLUMNS_ALIGNED ? 4 * COLUMNS : 4);
#endif

// Each input row is loaded once, and added to every one of the WY outputs that the filter reaches.
#define DOWN_A_COLUMN(type, from, to)                                                              \
    {                                                                                              \
        type sum[WY];                                                                              \
        UNROLLED(y, WY) sum[y] = 0;                                                                \
        UNROLLED(step, WY + K - 1) {                                                               \
            const bool inside = (uint)(y0 + step - R) < (uint)height;                              \
            const type input = inside ? *(const __global type *)(from + (long)(step - R) * width) : 0; \
            UNROLLED(y, WY) if (step >= y && step - y < K) sum[y] += weights[step - y] * input;    \
        }                                                                                          \
        UNROLLED(y, WY) if (y0 + y < height) *(__global type *)(to + (long)y * width) = sum[y];    \
    }

// A work item computes WY rows of COLUMNS columns.
__kernel void along_y(const __global float *restrict rows, const __global float *restrict weights,
                      __global float *restrict out, int height, int width)
{
    const int x0 = get_global_id(0) * COLUMNS, y0 = get_global_id(1) * WY;
    if (x0 >= width || y0 >= height) return;
    rows += (long)y0 * width + x0;
    out += (long)y0 * width + x0;
    if (COLUMNS_ALIGNED || x0 + COLUMNS <= width) {
        DOWN_A_COLUMN(columns, rows, out)
    } else {
#pragma unroll 1
        for (int x = 0; x0 + x < width; x++) DOWN_A_COLUMN(float, rows + x, out + x)
    }
}
