// c = a + b. A work item adds ITEMS vectors of VW elements.

#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)

#if VW == 1
typedef T vector;
#else
typedef JOIN(T, VW) vector;
#endif

// An ordinary store makes a CPU read the cache line that it is about to overwrite. Compilers that
// are built on Clang have a store that does not.
#if STREAM && defined(__clang__)
#define STORE(value, p) __builtin_nontemporal_store(value, p)
#else
#define STORE(value, p) (*(p) = (value))
#endif

__kernel void vecadd(const __global T *restrict a, const __global T *restrict b,
                     __global T *restrict c, long n)
{
    // Neighbouring items take neighbouring vectors, so that a GPU merges their accesses.
    const long first = get_group_id(0) * get_local_size(0) * ITEMS + get_local_id(0);
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        const long i = first + item * get_local_size(0);
        if ((i + 1) * VW <= n) {
            // Buffers are aligned for any vector, and NVIDIA splits vloadN into scalar loads.
            const vector sum = ((const __global vector *)a)[i] + ((const __global vector *)b)[i];
            STORE(sum, (__global vector *)c + i);
        } else {
            for (long j = i * VW; j < n; j++) c[j] = a[j] + b[j];
        }
    }
}
