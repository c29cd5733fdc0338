// The sum of x, as one partial sum per work group: OpenCL 1.2 has no atomic float addition, and
// leaving the last step to the host keeps the result the same from run to run.
//
// A work item adds up ITEMS vectors of VW elements.
#include "vector.h"

__kernel void reduce(const __global float *restrict x, __global float *restrict partial,
                     __local float *sums, long n)
{
    const int item = get_local_id(0), group = get_local_size(0);
    const long start = (long)get_group_id(0) * group * (ITEMS * VW);
    const int count = min(n - start, (long)group * (ITEMS * VW));
    x += start;

    // A GPU merges the loads of neighbouring items, so they take neighbouring vectors. A CPU runs
    // one item after another, so each takes a run of its own.
    const int first = IS_CPU ? item * ITEMS : item, stride = IS_CPU ? 1 : group;
    floatv sum = 0;
    if (count == group * (ITEMS * VW)) {
#pragma unroll 8
        for (int i = 0; i < ITEMS; i++) sum += load(x + (first + i * stride) * VW, true);
    } else {
        for (int i = item * VW; i < count; i += group * VW)
            sum += load_clipped(x + i, i, count, false);
    }
    const float each[VW] = {EACH(sum)};
    float total = 0;
    UNROLLED(i, VW) total += each[i];
    sums[item] = total;

    // Fold the upper half onto the lower. Rounding up lets the group have any size.
    for (int left = group; left > 1; left = (left + 1) / 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < left / 2) sums[item] += sums[item + (left + 1) / 2];
    }
    if (item == 0) partial[get_group_id(0)] = sums[0];
}
