// A 3 x 3 x 3 convolution layer, as torch.nn.functional.conv3d(volume, weights, padding=1).
//
// A work item computes WY rows of one vector of outputs, in WC output channels, so each input that
// it loads serves WC channels and each weight WY * VW outputs. With STAGE > 0 the work group copies
// the weights of that many input channels to local memory, ordered so that an item can read its WC
// weights for a tap as vectors.
#define K 3
#define WX 1
#define TAPS 27
#include "stencil.h"

__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void conv3d_layer(const __global float *restrict volume, const __global float *restrict weights,
                  __global float *restrict out,
                  int in_channels, int out_channels, int depth, int height, int width)
{
    // The three axes share dimension 0, so that small or ragged volumes still fill work groups.
    const uint across = (width + VW - 1) / VW, down = (height + WY - 1) / WY;
    const uint block = get_global_id(0);
    const int x0 = block % across * VW, y0 = block / across % down * WY, z0 = block / across / down;
    const int channel0 = get_group_id(1) * WC;
    const long plane = (long)height * width, voxels = plane * depth;
    const long first = z0 * plane + (long)y0 * width + x0;
    volume += get_group_id(2) * in_channels * voxels + first;
    out += (get_group_id(2) * out_channels + channel0) * voxels + first;
    if (!STAGE && z0 >= depth) return;

// Channels beyond the last repeat it, and are not stored.
#define FILTER(c) (weights + (long)min(channel0 + (c), out_channels - 1) * in_channels * TAPS)

    floatv sum[WC][WY];
    UNROLLED(c, WC) UNROLLED(y, WY) sum[c][y] = 0;

#if STAGE
    __local float staged[STAGE * TAPS][WC] __attribute__((aligned(16)));
#define WEIGHT(c, tap) staged[source % STAGE * TAPS + (tap)][c]
#else
#define WEIGHT(c, tap) FILTER(c)[source * TAPS + (tap)]
#endif

    for (uint source = 0; source < in_channels; source++, volume += voxels) {
#if STAGE
        if (source % STAGE == 0) {
            const int count = min(STAGE, in_channels - (int)source) * TAPS;
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int i = get_local_id(0); i < count; i += GROUP)
                UNROLLED(c, WC) staged[i][c] = FILTER(c)[source * TAPS + i];
            barrier(CLK_LOCAL_MEM_FENCE);
        }
#endif
#if UNROLL
#pragma unroll
#else
#pragma unroll 1
#endif
        for (int dz = 0; dz < 3; dz++) {
            const int z = z0 + dz - 1;
            floatv window[WY + 2][3];
            UNROLLED(i, WY + 2) {
                const int y = y0 + i - 1;
                // A row outside the volume has length 0, so one comparison clips all three axes.
                const int length = (uint)z < (uint)depth && (uint)y < (uint)height ? width : 0;
                lanes row[SPAN];
                clear_row(row);
                load_row(row, volume + (dz - 1) * plane + (i - 1) * width, x0, length);
                UNROLLED(dx, 3) window[i][dx] = tap_inputs(row, 0, dx);
            }
            UNROLLED(dy, 3) UNROLLED(dx, 3) UNROLLED(c, WC) {
                const float weight = WEIGHT(c, dz * 9 + dy * 3 + dx);
                UNROLLED(y, WY) sum[c][y] += weight * window[y + dy][dx];
            }
        }
    }

    UNROLLED(c, WC) UNROLLED(y, WY)
        if (channel0 + c < out_channels && z0 < depth && y0 + y < height)
            store_clipped(sum[c][y], out + c * voxels + y * width, x0, width, ALIGNED);
}
