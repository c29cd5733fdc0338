// Vectors of VW floats, loaded from and stored to arrays of T: float, or half as storage only,
// which needs no cl_khr_fp16.
//
// `aligned` promises that the address is a whole number of vectors into its buffer. It must be
// known at compile time, and is worth the trouble because NVIDIA splits vloadN into N scalar loads.
#ifndef VECTOR_H
#define VECTOR_H

#ifndef T
#define T float
#endif

#define INLINE static inline __attribute__((always_inline))
#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)

// Private arrays stay in registers only if every index is a constant, so loops over them unroll.
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

#if VW == 1
#define VECTOR(name) name
#define VLOAD(p) (*(p))
#define VSTORE(v, p) (*(p) = (v))
#else
#define VECTOR(name) JOIN(name, VW)
#define VLOAD(p) VECTOR(vload)(0, p)
#define VSTORE(v, p) VECTOR(vstore)(v, 0, p)
#endif

typedef VECTOR(float) floatv;

// Vectors as they lie in a buffer. One over host memory may be aligned to only 16 bytes, which is
// all that a GPU's widest load needs.
#define IN_BUFFER(bytes) __attribute__((aligned((bytes) < 16 ? (bytes) : 16)))
typedef VECTOR(float) stored_floats IN_BUFFER(4 * VW);
typedef VECTOR(ushort) stored_halves IN_BUFFER(2 * VW);

// For putting a vector together lane by lane.
typedef union {
    floatv vector;
    float lane[VW];
} lanes;

// For taking one apart: `float each[VW] = {EACH(v)}`. Read through the union, the lanes can become
// one 128-bit integer in LLVM, which Oclgrind cannot run.
#define EACH(v) JOIN(EACH_OF_, VW)((v))
#define EACH_OF_1(v) v
#define EACH_OF_2(v) v.x, v.y
#define EACH_OF_4(v) v.x, v.y, v.z, v.w
#define EACH_OF_8(v) EACH_OF_4(v.lo), EACH_OF_4(v.hi)
#define EACH_OF_16(v) EACH_OF_8(v.lo), EACH_OF_8(v.hi)

INLINE void unpack(floatv v, float *to)
{
    const float each[VW] = {EACH(v)};
    UNROLLED(i, VW) to[i] = each[i];
}

#ifdef T_IS_half

#define GET(p, i) vload_half(i, p)
#define SET(p, i, value) vstore_half(value, i, p)

INLINE floatv load(const __global T *p, bool aligned)
{
    if (!aligned) return VECTOR(vload_half)(0, p);
    const VECTOR(ushort) bits = *(const __global stored_halves *)p;
    return VECTOR(vload_half)(0, (const half *)&bits);
}

INLINE void store(floatv v, __global T *p, bool aligned)
{
    if (aligned) {
        VECTOR(ushort) bits;
        VECTOR(vstore_half)(v, 0, (half *)&bits);
        *(__global stored_halves *)p = bits;
    } else {
        VECTOR(vstore_half)(v, 0, p);
    }
}

#else

#define GET(p, i) ((p)[i])
#define SET(p, i, value) ((p)[i] = (value))

// PoCL takes a wide vloadN or vstoreN apart, and may not put it together again.
#if VW > 4
typedef floatv loose_floats __attribute__((aligned(4)));
#define LOAD_LOOSE(p) (*(const __global loose_floats *)(p))
#define STORE_LOOSE(v, p) (*(__global loose_floats *)(p) = (v))
#else
#define LOAD_LOOSE VLOAD
#define STORE_LOOSE VSTORE
#endif

INLINE floatv load(const __global T *p, bool aligned)
{
    return aligned ? *(const __global stored_floats *)p : LOAD_LOOSE(p);
}

INLINE void store(floatv v, __global T *p, bool aligned)
{
    if (aligned) *(__global stored_floats *)p = v;
    else STORE_LOOSE(v, p);
}

#endif

// The vector at p, which is element x of a row of n, with zeros for lanes outside the row. Here
// `aligned` also promises that x and n are multiples of VW, so no vector lies across an edge.
INLINE floatv load_clipped(const __global T *p, int x, int n, bool aligned)
{
    if (aligned || VW == 1) return (uint)x < (uint)n ? load(p, aligned) : (floatv)0;
    lanes v;
#if VW <= 4
    // Masked scalar loads keep the work items of a GPU in step.
    UNROLLED(i, VW) v.lane[i] = (uint)(x + i) < (uint)n ? GET(p, i) : 0;
#else
    if (x >= 0 && x + VW <= n) return load(p, false);
    if (x <= -VW || x >= n) return 0;
    if (x >= 0 && n >= VW) {  // the row's last whole vector, shifted down
        const lanes padded[2] = {{load(p + (n - VW - x), false)}, {0}};
        return VLOAD((const float *)padded + (x + VW - n));
    }
#pragma unroll 1
    for (int i = 0; i < VW; i++) v.lane[i] = (uint)(x + i) < (uint)n ? GET(p, i) : 0;
#endif
    return v.vector;
}

// Stores at p, which is element x >= 0 of a row of n, the lanes that are inside the row.
INLINE void store_clipped(floatv v, __global T *p, int x, int n, bool aligned)
{
    if (x + VW <= n) {
        store(v, p, aligned);
    } else if (!aligned) {
        const float each[VW] = {EACH(v)};
#if VW <= 4
        UNROLLED(i, VW - 1) if (x + i < n) SET(p, i, each[i]);
#else
#pragma unroll 1
        for (int i = 0; i < VW; i++) if (x + i < n) SET(p, i, each[i]);
#endif
    }
}

#endif
