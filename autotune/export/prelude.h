/* Tuned launch parameters, written by `autotune db export --format c`. C99 or C++; link with -lm.
 *
 *   autotune_launch launch;
 *   if (autotune_KERNEL(device, SIZES..., &launch) == 0) {
 *       clBuildProgram(program, 1, &device, launch.options, NULL, NULL);
 *       clEnqueueNDRangeKernel(queue, kernel, launch.dimensions, NULL, launch.global_size,
 *                              launch.has_local_size ? launch.local_size : NULL, 0, NULL, NULL);
 *   }
 *
 * A pipeline's function takes the number of a launch before &launch, from 0 up to launch.steps.
 *
 * A function returns -1, with the cause in launch.error, if every config that is valid at that size
 * is known to fail, or if the size overflows a scalar argument, a size_t or the options. A type
 * argument is a name such as "float16", or NULL for the default. Do not compile this with
 * -ffast-math: it relies on NaN.
 *
 * A program that loads OpenCL with dlopen says how it finds a function, before it includes this. It then
 * needs neither -lOpenCL nor OpenCL's headers; if it uses those, it includes them first. If this gives
 * NULL, a function returns -1.
 *
 *   #define AUTOTUNE_OPENCL(name) dlsym(library, #name)
 *
 * Names that start with autotuner_ are private. No kernel's name can clash with them.
 */
#if defined(AUTOTUNE_PRELUDE_1) || defined(AUTOTUNE_PRELUDE_2)
#error "another header in this program is from an older autotune; export it again"
#endif
#ifndef AUTOTUNE_PRELUDE_3
#define AUTOTUNE_PRELUDE_3

#include <math.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#ifdef AUTOTUNE_OPENCL
#ifndef CL_SUCCESS
typedef struct _cl_device_id *cl_device_id;
typedef uint32_t cl_uint;
#endif
#ifdef _WIN32
#define AUTOTUNE_CALL __stdcall
#else
#define AUTOTUNE_CALL
#endif
#define AUTOTUNE_INFO(name, of) ((int32_t(AUTOTUNE_CALL *)(struct of *, uint32_t, size_t, void *, size_t *))(uintptr_t)(name))
#define AUTOTUNE_DEVICE_INFO AUTOTUNE_INFO(AUTOTUNE_OPENCL(clGetDeviceInfo), _cl_device_id)
#define AUTOTUNE_PLATFORM_INFO AUTOTUNE_INFO(AUTOTUNE_OPENCL(clGetPlatformInfo), _cl_platform_id)
#else
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif
#define AUTOTUNE_DEVICE_INFO clGetDeviceInfo
#define AUTOTUNE_PLATFORM_INFO clGetPlatformInfo
#endif

/* OpenCL's own numbers. */
enum {
    autotuner_PLATFORM = 0x1031, autotuner_TYPE = 0x1000, autotuner_LOCAL_MEM_SIZE = 0x1023,
    autotuner_MAX_COMPUTE_UNITS = 0x1002, autotuner_PREFERRED_VECTOR_WIDTH_FLOAT = 0x100A,
    autotuner_MAX_WORK_GROUP_SIZE = 0x1004, autotuner_MAX_WORK_ITEM_SIZES = 0x1005,
    autotuner_EXTENSIONS = 0x1030, autotuner_VERSION = 0x102F, autotuner_NAME = 0x102B,
    autotuner_VENDOR = 0x102C, autotuner_DRIVER_VERSION = 0x102D, autotuner_PLATFORM_NAME = 0x902,
    autotuner_PLATFORM_VERSION = 0x901, autotuner_TYPE_CPU = 0x2, autotuner_TYPE_GPU = 0x4
};

typedef struct {
    const char *match;   /* "exact", "size" (borrowed from another size) or "default" */
    const char *kernel;  /* the entry point */
    const char *source;  /* the text that was tuned, with its headers in place */
    char options[4096];
    cl_uint dimensions;
    size_t global_size[3], local_size[3];
    int has_local_size;
    size_t arg_bytes[128]; /* by position: the size of each buffer and __local argument */
    int batch_modifier;    /* for clSetKernelExecInfo(kernel, 0x41E6, ...) on Arm, if not 0 */
    cl_uint batch_size;    /* for clSetKernelExecInfo(kernel, 0x41E5, ...) on Arm, if not 0 */
    char arg_cleared[128]; /* by position: 1 for an output to fill with zeros before each launch */
    const char *error;     /* NULL after a success */
    cl_uint steps;         /* the number of launches in all */
    size_t global_offset[3];
    cl_uint arg_count;
    const char *arg_name[128]; /* by position: the spec's name, which for an alias is its array's */
    size_t arg_offset[128];    /* by position: the bytes before an array, or an alias, in its buffer */
    double arg_value[128];     /* by position: the value of each scalar that is one number */
} autotune_launch;

typedef struct {
    char identity[9 * 1024];
    const char *nonuniform, *arm_nonuniform;
    int is_rusticl, batch_size, batch_modifier;
    double max_work_group_size, items[3], local_mem_size, compute_units, preferred_vector_width;
    double is_cpu, is_gpu;
} autotuner_device;

/* Returns whether all of it fitted. */
static inline int autotuner_append(char *text, size_t room, const char *format, ...) {
    size_t used = strlen(text);
    int added;
    va_list values;
    va_start(values, format);
    added = vsnprintf(text + used, room - used, format, values);
    va_end(values);
    return added >= 0 && (size_t)added < room - used;
}

static inline void autotuner_identify(autotuner_device *d, int status, char *text) {
    size_t end = !status ? strlen(text) : 0;
    while (end && (unsigned char)text[end - 1] <= ' ') end--;
    text[end] = 0;
    autotuner_append(d->identity, sizeof d->identity, "%s\n", text + strspn(text, " \t\n"));
}

/* The option for an OpenCL C with non-uniform groups. A compiler may be older than its API. */
static inline const char *autotuner_standard(cl_device_id id, const char *version) {
    struct { cl_uint version; char name[64]; } languages[32];
    char language[1024] = "";
    cl_uint uneven = 0;
    size_t bytes = 0, i;
    AUTOTUNE_DEVICE_INFO(id, 0x103D, sizeof language, language, NULL);
    if (!strncmp(version, "OpenCL 2", 8)) return strncmp(language, "OpenCL C 1", 10) ? "-cl-std=CL2.0" : "";
    if (strncmp(version, "OpenCL 3", 8) || AUTOTUNE_DEVICE_INFO(id, 0x1065, sizeof uneven, &uneven, NULL) ||
        !uneven || AUTOTUNE_DEVICE_INFO(id, 0x1066, sizeof languages, languages, &bytes)) return "";
    for (i = 0; i < bytes / sizeof *languages; i++)
        if (languages[i].version >> 22 == 3) return "-cl-std=CL3.0";
    return "";
}

/* NULL if the program has not found OpenCL's functions. */
static inline const autotuner_device *autotuner_describe(cl_device_id id, autotuner_device *d) {
    char text[1024] = "", version[1024] = "", extensions[16384] = "";
    struct _cl_platform_id *platform = NULL;
    uint64_t type = 0, local_bytes = 0, scheduling = 0;
    cl_uint units = 0, width = 0;
    size_t group = 0, items[16] = {0};
    int i;
#ifdef AUTOTUNE_OPENCL
    uintptr_t of_device = (uintptr_t)(AUTOTUNE_OPENCL(clGetDeviceInfo));
    uintptr_t of_platform = (uintptr_t)(AUTOTUNE_OPENCL(clGetPlatformInfo));
    if (!of_device || !of_platform) return NULL;
#endif
#define AUTOTUNE_ASK(what, into) AUTOTUNE_DEVICE_INFO(id, what, sizeof into, &into, NULL)
    AUTOTUNE_ASK(autotuner_PLATFORM, platform);
    AUTOTUNE_ASK(autotuner_TYPE, type);
    AUTOTUNE_ASK(autotuner_LOCAL_MEM_SIZE, local_bytes);
    AUTOTUNE_ASK(autotuner_MAX_COMPUTE_UNITS, units);
    AUTOTUNE_ASK(autotuner_PREFERRED_VECTOR_WIDTH_FLOAT, width);
    AUTOTUNE_ASK(autotuner_MAX_WORK_GROUP_SIZE, group);
    AUTOTUNE_ASK(autotuner_MAX_WORK_ITEM_SIZES, items);
    AUTOTUNE_ASK(autotuner_EXTENSIONS, extensions);
    AUTOTUNE_ASK(autotuner_VERSION, version);
    d->arm_nonuniform = strstr(extensions, "cl_arm_non_uniform_work_group_size")
                            ? "-cl-arm-non-uniform-work-group-size" : "";
    if (!*(d->nonuniform = autotuner_standard(id, version))) d->nonuniform = d->arm_nonuniform;
    if (strstr(extensions, "cl_arm_scheduling_controls")) AUTOTUNE_ASK(0x41E4, scheduling);
    d->batch_size = (scheduling & 2) != 0;
    d->batch_modifier = (scheduling & 4) != 0;
    d->identity[0] = 0;
    autotuner_identify(d, AUTOTUNE_ASK(autotuner_NAME, text), text);
    autotuner_identify(d, strstr(extensions, "cl_amd_device_attribute_query")
                             ? AUTOTUNE_ASK(0x4038, text) : -1, text); /* the board's name */
    autotuner_identify(d, AUTOTUNE_ASK(autotuner_VENDOR, text), text);
    autotuner_append(d->identity, sizeof d->identity, "%u\n", units);
    autotuner_identify(d, AUTOTUNE_PLATFORM_INFO(platform, autotuner_PLATFORM_NAME, sizeof text, text, NULL), text);
    d->is_rusticl = !strcmp(text, "rusticl");
    autotuner_identify(d, AUTOTUNE_PLATFORM_INFO(platform, autotuner_PLATFORM_VERSION, sizeof text, text, NULL), text);
    autotuner_identify(d, 0, version);
    autotuner_identify(d, AUTOTUNE_ASK(0x103D, text), text); /* the OpenCL C version */
    autotuner_identify(d, AUTOTUNE_ASK(autotuner_DRIVER_VERSION, text), text);
#undef AUTOTUNE_ASK
    d->max_work_group_size = (double)group;
    for (i = 0; i < 3; i++) d->items[i] = (double)items[i];
    d->local_mem_size = (double)local_bytes;
    d->compute_units = units;
    d->preferred_vector_width = width;
    d->is_cpu = (type & autotuner_TYPE_CPU) && !(type & autotuner_TYPE_GPU);
    d->is_gpu = (type & autotuner_TYPE_GPU) && !(type & autotuner_TYPE_CPU);
    return d;
}

/* Expressions work on doubles. A NULL local size is NaN. Word i is 1e300 + i * 1e290, which no
 * size reaches. Words are in alphabetical order, so the first is the empty one. */
static inline int autotuner_is_word(double a) { return a >= 1e300 && a < 1.001e300; }
static inline int autotuner_word(double a) { return (int)((a - 1e300) / 1e290 + 0.5); }
static inline int autotuner_true(double a) { return autotuner_is_word(a) ? autotuner_word(a) > 0 : fabs(a) > 0; }
static inline double autotuner_and(double a, double b) { return autotuner_true(a) ? b : a; }
static inline double autotuner_or(double a, double b) { return autotuner_true(a) ? a : b; }
static inline double autotuner_differ(double a, double b) { return a < b || a > b; }
static inline double autotuner_mod(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
static inline double autotuner_floor_divide(double a, double b) {
    double rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return rest != rest ? a / b : floor(quotient) + (quotient - floor(quotient) > 0.5);
}
static inline double autotuner_min(double a, double b) { return a < b || a != a ? a : b; }
static inline double autotuner_max(double a, double b) { return a > b || a != a ? a : b; }
static inline double autotuner_bits(double a, char how, double b) {
    long long x, y;
    if (!(fabs(a) < ldexp(1, 63) && fabs(b) < ldexp(1, 63))) return NAN;
    x = (long long)a, y = (long long)b;
    return (double)(how == '&' ? x & y : how == '|' ? x | y : x ^ y);
}

/* Each of these returns whether its value fits. */
static inline int autotuner_size(size_t *size, double value) {
    if (value > ldexp(1, 53) || value >= ldexp(1, 8 * (int)sizeof *size)) return 0;
    *size = value > 0 ? (size_t)value : 0;
    return 1;
}

/* Counts a launch, and gives the place to describe it in. */
static inline autotune_launch *autotuner_next(autotune_launch *launch, autotune_launch *other,
                                              cl_uint wanted, int *valid) {
    *valid = *valid && launch->steps < 20000;
    return launch->steps++ == wanted ? launch : other;
}

static inline int autotuner_option(autotune_launch *launch, const char *text) {
    return !*text || autotuner_append(launch->options, sizeof launch->options, *launch->options ? " %s" : "%s", text);
}

/* `plain` and `spaced` are formats: the second is for a word with a space. */
static inline int autotuner_define(autotune_launch *launch, const char *plain, const char *spaced,
                                   double value, const char *const *words) {
    char text[sizeof launch->options] = "", number[64] = "", *comma;
    const char *word = autotuner_is_word(value) ? words[autotuner_word(value)] : number;
    autotuner_append(number, sizeof number, "%.17g", value != value ? fabs(value) : value + 0.0);
    if ((comma = strchr(number, ','))) *comma = '.'; /* whatever the locale */
    return autotuner_append(text, sizeof text, strchr(word, ' ') ? spaced : plain, word) &&
           autotuner_option(launch, text);
}

#endif
