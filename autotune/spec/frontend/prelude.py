"""What an OpenCL compiler knows before the first line. Clang itself declares the functions."""

import math

_SCALARS = "char uchar short ushort int uint long ulong half float double"
_USUAL = (
    "cl_khr_fp16 cl_khr_fp64 cl_khr_3d_image_writes cl_khr_byte_addressable_store "
    "cl_khr_global_int32_base_atomics cl_khr_global_int32_extended_atomics "
    "cl_khr_local_int32_base_atomics cl_khr_local_int32_extended_atomics cl_khr_int64_base_atomics "
    "cl_khr_int64_extended_atomics cl_khr_subgroups cl_khr_depth_images"
)
_IN_CLANG = (
    f"{_USUAL} cl_khr_gl_msaa_sharing cl_khr_mipmap_image cl_khr_mipmap_image_writes "
    "cl_khr_srgb_image_writes cles_khr_int64 cl_amd_media_ops cl_amd_media_ops2 cl_intel_subgroups "
    "cl_intel_subgroups_short cl_intel_device_side_avc_motion_estimation "
    "cl_clang_storage_class_specifiers"
)
_TYPES = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION __cl_clang_variadic_functions : enable
typedef unsigned char uchar; typedef unsigned short ushort;
typedef unsigned int uint; typedef unsigned long ulong;
typedef __SIZE_TYPE__ size_t; typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef __INTPTR_TYPE__ intptr_t; typedef __UINTPTR_TYPE__ uintptr_t;
typedef uint cl_mem_fence_flags;
#define NULL ((void *)0)
#define kernel_exec(X, T) __kernel
#define __kernel_exec(X, T) __kernel
int printf(__constant const char *, ...);
#if __OPENCL_C_VERSION__ >= 200
typedef enum { memory_scope_work_item, memory_scope_work_group, memory_scope_device,
  memory_scope_all_svm_devices, memory_scope_all_devices = 3, memory_scope_sub_group } memory_scope;
typedef enum { memory_order_relaxed, memory_order_acquire = 2, memory_order_release,
  memory_order_acq_rel, memory_order_seq_cst } memory_order;
typedef int kernel_enqueue_flags_t; typedef int clk_profiling_info;
typedef struct { uint dimensions; size_t offset[3], size[3], group[3]; } ndrange_t;
#define ATOMIC_VAR_INIT(x) (x)
#define ATOMIC_FLAG_INIT 0
#endif
"""
_FEATURES = (
    "generic_address_space program_scope_global_variables device_enqueue pipes images "
    "read_write_images atomic_order_acq_rel atomic_order_seq_cst atomic_scope_device "
    "atomic_scope_all_devices work_group_collective_functions"
)
_NUMBERS = (
    "CL_VERSION_1_0=100 CL_VERSION_1_1=110 CL_VERSION_1_2=120 CL_VERSION_2_0=200 "
    "CL_VERSION_3_0=300 __IMAGE_SUPPORT__=1 CHAR_BIT=8 SCHAR_MAX=127 SCHAR_MIN=(-128) CHAR_MAX=127 "
    "CHAR_MIN=(-128) UCHAR_MAX=255 SHRT_MAX=32767 SHRT_MIN=(-32768) USHRT_MAX=65535 "
    "INT_MAX=2147483647 INT_MIN=(-2147483647-1) UINT_MAX=0xffffffff LONG_MAX=0x7fffffffffffffffL "
    "LONG_MIN=(-LONG_MAX-1) ULONG_MAX=0xffffffffffffffffUL MAXFLOAT=FLT_MAX FP_ILOGB0=INT_MIN "
    "FP_ILOGBNAN=INT_MAX HUGE_VALF=__builtin_huge_valf() HUGE_VAL=__builtin_huge_val() "
    "INFINITY=__builtin_inff() NAN=as_float(INT_MAX) CLK_LOCAL_MEM_FENCE=1 CLK_GLOBAL_MEM_FENCE=2 "
    "CLK_IMAGE_MEM_FENCE=4 CLK_ADDRESS_NONE=0 CLK_ADDRESS_CLAMP_TO_EDGE=2 CLK_ADDRESS_CLAMP=4 "
    "CLK_ADDRESS_REPEAT=6 CLK_ADDRESS_MIRRORED_REPEAT=8 CLK_NORMALIZED_COORDS_FALSE=0 "
    "CLK_NORMALIZED_COORDS_TRUE=1 CLK_FILTER_NEAREST=16 CLK_FILTER_LINEAR=32 CLK_SUCCESS=0 "
    "CLK_ENQUEUE_FLAGS_NO_WAIT=0 CLK_ENQUEUE_FLAGS_WAIT_KERNEL=1 CLK_ENQUEUE_FLAGS_WAIT_WORK_GROUP=2"
)
_FORMATS = {
    0x10B0: "R A RG RA RGB RGBA BGRA ARGB INTENSITY LUMINANCE Rx RGx RGBx DEPTH DEPTH_STENCIL "
    "sRGB sRGBx sRGBA sBGRA ABGR",
    0x10D0: "SNORM_INT8 SNORM_INT16 UNORM_INT8 UNORM_INT16 UNORM_SHORT_565 UNORM_SHORT_555 "
    "UNORM_INT_101010 SIGNED_INT8 SIGNED_INT16 SIGNED_INT32 UNSIGNED_INT8 UNSIGNED_INT16 "
    "UNSIGNED_INT32 HALF_FLOAT FLOAT UNORM_INT24",
}
_LIMITS = "DIG MANT_DIG MAX_10_EXP MAX_EXP MIN_10_EXP MIN_EXP MAX MIN EPSILON"
_MATH = {
    "E": math.e,
    "LOG2E": 1 / math.log(2),
    "LOG10E": 1 / math.log(10),
    "LN2": math.log(2),
    "LN10": math.log(10),
    "PI": math.pi,
    "PI_2": math.pi / 2,
    "PI_4": math.pi / 4,
    "1_PI": 1 / math.pi,
    "2_PI": 2 / math.pi,
    "2_SQRTPI": 2 / math.sqrt(math.pi),
    "SQRT2": math.sqrt(2),
    "SQRT1_2": math.sqrt(0.5),
}


def _macros(version: int) -> dict[str, object]:
    macros: dict[str, object] = {"__OPENCL_VERSION__": version}
    macros |= (pair.partition("=")[::2] for pair in _NUMBERS.split())
    for first, names in _FORMATS.items():
        macros |= {f"CLK_{name}": code for code, name in enumerate(names.split(), first)}
    for ours, clangs, tail, suffix in (
        ("FLT", "FLT", "_F", "f"),
        ("DBL", "DBL", "", ""),
        ("HALF", "FLT16", "_H", "h"),
    ):
        macros |= {f"{ours}_{name}": f"__{clangs}_{name}__" for name in _LIMITS.split()}
        macros |= {f"M_{name}{tail}": f"{value}{suffix}" for name, value in _MATH.items()}
        macros[f"{ours}_RADIX"] = 2
    halves = {"DIG": 3, "MANT_DIG": 11, "MAX_10_EXP": 4, "MAX_EXP": 16, "MIN_10_EXP": -4}
    halves |= {"MIN_EXP": -13}
    macros |= {f"HALF_{name}": f"({value})" for name, value in halves.items()}
    return macros | {"HALF_MAX": "65504.0h", "HALF_MIN": "0x1p-14h", "HALF_EPSILON": "0x1p-10h"}


def prelude(extensions: str | None, version: int) -> str:
    lines = [_TYPES, "#if __OPENCL_C_VERSION__ >= 200"]
    lines += [f"#define __opencl_c_{name} 1" for name in _FEATURES.split()]
    lines += ["#endif", "#define __opencl_c_int64 1"]
    for scalar in _SCALARS.split():
        for lanes in ("", 2, 3, 4, 8, 16):
            name = f"{scalar}{lanes}"
            lines += [f"#define as_{name}(x) __builtin_astype((x), {name})"]
            if lanes:
                lines += [f"typedef {scalar} {name} __attribute__((ext_vector_type({lanes})));"]
    for name in ("size_t", "ptrdiff_t", "intptr_t", "uintptr_t"):
        lines += [f"#define as_{name}(x) __builtin_astype((x), {name})"]
    for name, body in _macros(version).items():  # an option may have defined it
        lines += [f"#ifndef {name}", f"#define {name} {body}", "#endif"]
    present = (_USUAL if extensions is None else extensions).split()
    lines += [f"#undef {name}" for name in _IN_CLANG.split() if name not in present]
    lines += [f"#define {name} 1" for name in present if name.isidentifier()]
    if "cl_khr_subgroups" in present or "cl_intel_subgroups" in present:
        lines += ["#define __opencl_subgroup_builtins 1"]
    return "\n".join(lines) + "\n"
