// c = a + b. A work item adds ITEMS vectors of VW elements.

#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)

#if VW == 1
typedef T vector;
#elif VW <= 4
typedef JOIN(T, VW) vector;
#else
// A buffer over host memory may be aligned to only 16 bytes.
typedef JOIN(T, VW) vector __attribute__((aligned(16)));
#endif

// An ordinary store makes a CPU read the cache line that it is about to overwrite. Compilers that
// are built on Clang have a store that does not. It needs an address that is a multiple of its
// size, which it takes from the value's type, so a less aligned buffer gets 16 bytes at a time.
#if STREAM && VW >= 8 && defined(__clang__)
#define PUT(type, v, p) __builtin_nontemporal_store((type)(v), (__global type *)(p))
#define PUT_8(v, p) PUT(JOIN(T, 4), v.lo, p), PUT(JOIN(T, 4), v.hi, p + 4)
#define PUT_16(v, p) PUT_8(v.lo, p), PUT_8(v.hi, p + 8)
#define STORE(v, array, i)                                                        \
    if ((size_t)array % sizeof(vector) == 0) PUT(JOIN(T, VW), v, array + i * VW); \
    else JOIN(PUT_, VW)(v, array + i * VW)
#else
#define STORE(v, array, i) ((__global vector *)array)[i] = v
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
            // Casts, because NVIDIA splits vloadN into scalar loads.
            const vector sum = ((const __global vector *)a)[i] + ((const __global vector *)b)[i];
            STORE(sum, c, i);
        } else {
            for (long j = i * VW; j < n; j++) c[j] = a[j] + b[j];
        }
    }
}
