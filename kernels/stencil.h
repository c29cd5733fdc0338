// Rows of inputs for a work item that computes WX vectors side by side, with a filter K wide.
#ifndef STENCIL_H
#define STENCIL_H

#include "vector.h"

#define R (K / 2)
#define HALO ((R + VW - 1) / VW)  // vectors to each side of the outputs
#define SPAN (WX + 2 * HALO)      // vectors in a row of inputs

INLINE void clear_row(lanes *row)
{
    UNROLLED(i, SPAN) row[i].vector = 0;
}

// Loads the inputs around p, which is element x0 of a row of n. Lanes outside the row must be zero
// already, which lets a loop over the same columns clear them only once.
INLINE void load_row(lanes *row, const __global T *p, int x0, int n)
{
    p -= HALO * VW;
    x0 -= HALO * VW;
#if VW > 4
    // Vectors this wide are mostly a CPU's, where one predicted branch beats many checks.
    if (!ALIGNED && x0 >= 0 && x0 + SPAN * VW <= n)
        UNROLLED(i, SPAN) row[i].vector = load(p + i * VW, false);
    else
        UNROLLED(i, SPAN) row[i].vector = load_clipped(p + i * VW, x0 + i * VW, n, ALIGNED);
#elif ALIGNED
    UNROLLED(i, SPAN) if ((uint)(x0 + i * VW) < (uint)n) row[i].vector = load(p + i * VW, true);
#else
    UNROLLED(i, SPAN * VW) if ((uint)(x0 + i) < (uint)n) row[i / VW].lane[i % VW] = GET(p, i);
#endif
}

// The inputs of tap dx for the item's x-th vector: free on a GPU, where a vector is only a group of
// registers, and one shuffle on a CPU.
INLINE floatv tap_inputs(const lanes *row, int x, int dx)
{
    const int first = (HALO + x) * VW + dx - R;
    const floatv low = row[first / VW].vector, high = row[(first + VW - 1) / VW].vector;
    const float both[2 * VW] = {EACH(low), EACH(high)};
    lanes v;
    UNROLLED(i, VW) v.lane[i] = both[first % VW + i];
    return v.vector;
}

// Weight i of `count`. In unrolled code the compiler merges equal loads, so one load fetches four.
// A CPU gains nothing by that, and with many weights its compiler would give up unrolling.
INLINE float weight_at(const __global T *weights, int i, int count)
{
#if VW > 4
    if (count > 400) return GET(weights, i);
#endif
    if (!UNROLL || i >= count / 4 * 4) return GET(weights, i);
#ifdef T_IS_half
    const ushort4 bits = ((const __global ushort4 *)weights)[i / 4];
    const float4 four = vload_half4(0, (const half *)&bits);
#else
    const float4 four = ((const __global float4 *)weights)[i / 4];
#endif
    const float each[4] = {EACH_OF_4(four)};
    return each[i % 4];
}

#endif
