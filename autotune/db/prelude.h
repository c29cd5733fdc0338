/* Tuned launch parameters, written by `autotune db export --format c`. C99 or C++; link with -lm.
 *
 *   autotune_launch launch;
 *   if (autotune_KERNEL(device, SIZES..., &launch) == 0) {
 *       clBuildProgram(program, 1, &device, launch.options, NULL, NULL);
 *       clEnqueueNDRangeKernel(queue, kernel, launch.dimensions, NULL, launch.global_size,
 *                              launch.has_local_size ? launch.local_size : NULL, 0, NULL, NULL);
 *   }
 *
 * A function returns -1 if no known config is valid at that size. A type argument is a name such as
 * "float16", or NULL for the default. Do not compile this with -ffast-math: it relies on NaN.
 */
#ifndef AUTOTUNE_PRELUDE_1
#define AUTOTUNE_PRELUDE_1

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif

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
} autotune_launch;

typedef struct {
    char identity[9 * 1024];
    const char *nonuniform;
    double max_work_group_size, items[3], local_mem_size, compute_units, preferred_vector_width;
    double is_cpu, is_gpu;
} autotune_device;

static inline void autotune_append(char *text, size_t room, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(text + strlen(text), room - strlen(text), format, values);
    va_end(values);
}

static inline void autotune_identify(autotune_device *d, cl_int status, char *text) {
    size_t end = status == CL_SUCCESS ? strlen(text) : 0;
    while (end && (unsigned char)text[end - 1] <= ' ') end--;
    text[end] = 0;
    autotune_append(d->identity, sizeof d->identity, "%s\n", text + strspn(text, " \t\n"));
}

static inline void autotune_describe(cl_device_id id, autotune_device *d) {
    char text[1024], version[1024] = "", extensions[16384] = "";
    cl_platform_id platform = NULL;
    cl_device_type type = 0;
    cl_ulong local_bytes = 0;
    cl_uint units = 0, width = 0, uneven = 0;
    size_t group = 0, items[16] = {0};
    int i;
#define AUTOTUNE_ASK(what, into) clGetDeviceInfo(id, what, sizeof into, &into, NULL)
    AUTOTUNE_ASK(CL_DEVICE_PLATFORM, platform);
    AUTOTUNE_ASK(CL_DEVICE_TYPE, type);
    AUTOTUNE_ASK(CL_DEVICE_LOCAL_MEM_SIZE, local_bytes);
    AUTOTUNE_ASK(CL_DEVICE_MAX_COMPUTE_UNITS, units);
    AUTOTUNE_ASK(CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT, width);
    AUTOTUNE_ASK(CL_DEVICE_MAX_WORK_GROUP_SIZE, group);
    AUTOTUNE_ASK(CL_DEVICE_MAX_WORK_ITEM_SIZES, items);
    AUTOTUNE_ASK(CL_DEVICE_EXTENSIONS, extensions);
    AUTOTUNE_ASK(CL_DEVICE_VERSION, version);
    if (!strncmp(version, "OpenCL 3", 8)) AUTOTUNE_ASK(0x1065, uneven); /* non-uniform groups */
    d->nonuniform = !strncmp(version, "OpenCL 2", 8) ? "-cl-std=CL2.0"
                    : uneven                         ? "-cl-std=CL3.0"
                    : strstr(extensions, "cl_arm_non_uniform_work_group_size")
                        ? "-cl-arm-non-uniform-work-group-size" : "";
    d->identity[0] = 0;
    autotune_identify(d, AUTOTUNE_ASK(CL_DEVICE_NAME, text), text);
    autotune_identify(d, strstr(extensions, "cl_amd_device_attribute_query")
                             ? AUTOTUNE_ASK(0x4038, text) : -1, text); /* the board's name */
    autotune_identify(d, AUTOTUNE_ASK(CL_DEVICE_VENDOR, text), text);
    autotune_append(d->identity, sizeof d->identity, "%u\n", units);
    autotune_identify(d, clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof text, text, NULL), text);
    autotune_identify(d, clGetPlatformInfo(platform, CL_PLATFORM_VERSION, sizeof text, text, NULL), text);
    autotune_identify(d, CL_SUCCESS, version);
    autotune_identify(d, AUTOTUNE_ASK(0x103D, text), text); /* the OpenCL C version */
    autotune_identify(d, AUTOTUNE_ASK(CL_DRIVER_VERSION, text), text);
#undef AUTOTUNE_ASK
    d->max_work_group_size = (double)group;
    for (i = 0; i < 3; i++) d->items[i] = (double)items[i];
    d->local_mem_size = (double)local_bytes;
    d->compute_units = units;
    d->preferred_vector_width = width;
    d->is_cpu = (type & CL_DEVICE_TYPE_CPU) && !(type & CL_DEVICE_TYPE_GPU);
    d->is_gpu = (type & CL_DEVICE_TYPE_GPU) && !(type & CL_DEVICE_TYPE_CPU);
}

/* Expressions work on doubles. A NULL local size is NaN, and a word is a number from 2^60 up. */
#define AUTOTUNE_WORD(index) (1152921504606846976.0 + 1024.0 * (index))
static inline int autotune_true(double a) { return fabs(a) > 0; }
static inline double autotune_differ(double a, double b) { return a < b || a > b; }
static inline double autotune_mod(double a, double b) { return a - b * floor(a / b); }
static inline double autotune_min(double a, double b) { return a < b || a != a ? a : b; }
static inline double autotune_max(double a, double b) { return a > b || a != a ? a : b; }
static inline double autotune_bits(double a, char how, double b) {
    long long x, y;
    if (!isfinite(a + b)) return NAN;
    x = (long long)a, y = (long long)b;
    return (double)(how == '&' ? x & y : how == '|' ? x | y : x ^ y);
}

static inline void autotune_option(autotune_launch *launch, const char *text) {
    if (*text) autotune_append(launch->options, sizeof launch->options, *launch->options ? " %s" : "%s", text);
}

static inline void autotune_define(autotune_launch *launch, const char *name, double value,
                                   const char *const *words) {
    char text[1024] = "", *comma;
    if (value >= AUTOTUNE_WORD(0)) {
        const char *word = words[(int)((value - AUTOTUNE_WORD(0)) / 1024)];
        autotune_append(text, sizeof text, strchr(word, ' ') ? "-D%s=\"%s\"" : "-D%s=%s", name, word);
    } else {
        autotune_append(text, sizeof text, "-D%s=%.17g", name, value + 0.0);
        if ((comma = strchr(text, ','))) *comma = '.'; /* whatever the locale */
    }
    autotune_option(launch, text);
}

/* A row holds a device's number, whether it is lent, its config's number, and for each name of its
 * size the tuned value and the largest that it serves. */
typedef int (*autotune_try)(const autotune_device *, const double *size, int config, autotune_launch *);

static inline int autotune_choose(cl_device_id id, const double *size, int names,
                                  const char *const *devices, const double *rows, int count,
                                  int defaults, autotune_try attempt, autotune_launch *launch) {
    autotune_device d;
    double last = -1;
    int lent, i, j, last_row = -1;
    autotune_describe(id, &d);
    for (lent = 0; lent < 2; lent++) {
        for (last = -1;;) { /* the rows in order of distance, without sorting them */
            double best = INFINITY;
            int best_row = -1;
            for (i = 0; i < count; i++) {
                const double *row = rows + i * (2 * names + 3);
                double distance = 1;
                if (row[1] != lent || strcmp(devices[(int)row[0]], d.identity)) continue;
                for (j = 0; j < names; j++) {
                    double tuned = row[3 + 2 * j];
                    if (size[j] != tuned)
                        distance *= !lent || size[j] > row[4 + 2 * j] ? INFINITY
                            : (fmax(size[j], tuned) + 1) / (fmin(size[j], tuned) + 1);
                }
                if ((distance > last || (distance == last && i > last_row)) && distance < best)
                    best = distance, best_row = i;
            }
            if (best_row < 0) break;
            last = best, last_row = best_row;
            launch->match = lent ? "size" : "exact";
            if (attempt(&d, size, (int)rows[best_row * (2 * names + 3) + 2], launch)) return 0;
        }
    }
    launch->match = "default";
    for (i = 0; i < defaults; i++)
        if (attempt(&d, size, i, launch)) return 0;
    return -1;
}

#endif
