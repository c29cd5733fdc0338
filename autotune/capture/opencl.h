/* The little of OpenCL that the layer uses, so that building it needs no OpenCL headers. */

typedef void *Handle;
typedef void *const *Table; /* of functions, in the order of cl_icd_dispatch */
typedef uint32_t u32;
typedef uint64_t u64;
typedef const size_t *Sizes;
typedef struct { u32 order, type; } Format;

#define WAITS u32 waits, const Handle *wait, Handle *event
#define QUERY (Handle of, u32 what, size_t size, void *value, size_t *got)
#define QUERIED (of, what, size, value, got)

/* Its place in the table, result, name, parameters and arguments. */
#define MAKE_MEMORY(X)                                                                             \
  X(14, Handle, clCreateBuffer, (Handle c, u64 f, size_t n, void *p, int *e), (c, f, n, p, e))     \
  X(15, Handle, clCreateImage2D,                                                                   \
    (Handle c, u64 f, void *t, size_t w, size_t h, size_t r, void *p, int *e),                     \
    (c, f, t, w, h, r, p, e))                                                                      \
  X(16, Handle, clCreateImage3D,                                                                   \
    (Handle c, u64 f, void *t, size_t w, size_t h, size_t d, size_t r, size_t s, void *p, int *e), \
    (c, f, t, w, h, d, r, s, p, e))                                                                \
  X(82, Handle, clCreateSubBuffer, (Handle m, u64 f, u32 t, void *r, int *e), (m, f, t, r, e))     \
  X(96, Handle, clCreateImage, (Handle c, u64 f, void *t, void *d, void *p, int *e),               \
    (c, f, t, d, p, e))                                                                            \
  X(146, Handle, clCreateBufferWithProperties,                                                     \
    (Handle c, void *s, u64 f, size_t n, void *p, int *e), (c, s, f, n, p, e))                     \
  X(147, Handle, clCreateImageWithProperties,                                                      \
    (Handle c, void *s, u64 f, void *t, void *d, void *p, int *e), (c, s, f, t, d, p, e))

#define MAKE_SAMPLERS(X)                                                                           \
  X(22, Handle, clCreateSampler, (Handle c, u32 n, u32 a, u32 f, int *e), (c, n, a, f, e))         \
  X(133, Handle, clCreateSamplerWithProperties, (Handle c, void *p, int *e), (c, p, e))

#define MAY_WAIT(X)                                                                                \
  X(41, int, clWaitForEvents, (u32 n, const Handle *list), (n, list))                              \
  X(47, int, clFinish, (Handle q), (q))                                                            \
  X(48, int, clEnqueueReadBuffer, (Handle q, Handle m, u32 b, size_t o, size_t n, void *p, WAITS), \
    (q, m, b, o, n, p, waits, wait, event))                                                        \
  X(51, int, clEnqueueReadImage,                                                                   \
    (Handle q, Handle m, u32 b, Sizes o, Sizes n, size_t r, size_t s, void *p, WAITS),             \
    (q, m, b, o, n, r, s, p, waits, wait, event))                                                  \
  X(56, Handle, clEnqueueMapBuffer,                                                                \
    (Handle q, Handle m, u32 b, u64 f, size_t o, size_t n, WAITS, int *e),                         \
    (q, m, b, f, o, n, waits, wait, event, e))

#define HOOKED(X)                                                                                  \
  MAKE_MEMORY(X) MAKE_SAMPLERS(X) MAY_WAIT(X)                                                      \
  X(9, Handle, clCreateCommandQueue, (Handle c, Handle d, u64 flags, int *e), (c, d, flags, e))    \
  X(12, int, clGetCommandQueueInfo, QUERY, QUERIED)                                                \
  X(26, Handle, clCreateProgramWithSource, (Handle c, u32 n, void *s, Sizes l, int *e),            \
    (c, n, s, l, e))                                                                               \
  X(27, Handle, clCreateProgramWithBinary,                                                         \
    (Handle c, u32 n, void *d, Sizes l, char **b, int *s, int *e), (c, n, d, l, b, s, e))          \
  X(30, int, clBuildProgram, (Handle p, u32 n, void *d, const char *o, void *f, void *u),          \
    (p, n, d, o, f, u))                                                                            \
  X(32, int, clGetProgramInfo, QUERY, QUERIED)                                                     \
  X(34, Handle, clCreateKernel, (Handle p, const char *name, int *e), (p, name, e))                \
  X(35, int, clCreateKernelsInProgram, (Handle p, u32 n, Handle *k, u32 *got), (p, n, k, got))     \
  X(38, int, clSetKernelArg, (Handle k, u32 at, size_t n, const void *v), (k, at, n, v))           \
  X(45, int, clGetEventProfilingInfo, QUERY, QUERIED)                                              \
  X(59, int, clEnqueueNDRangeKernel,                                                               \
    (Handle q, Handle k, u32 rank, Sizes o, Sizes g, Sizes l, WAITS),                              \
    (q, k, rank, o, g, l, waits, wait, event))                                                     \
  X(60, int, clEnqueueTask, (Handle q, Handle k, WAITS), (q, k, waits, wait, event))               \
  X(84, Handle, clCreateUserEvent, (Handle c, int *e), (c, e))                                     \
  X(85, int, clSetUserEventStatus, (Handle event, int status), (event, status))                    \
  X(98, int, clCompileProgram,                                                                     \
    (Handle p, u32 n, void *d, const char *o, u32 h, Handle *hs, void *names, void *f, void *u),   \
    (p, n, d, o, h, hs, names, f, u))                                                              \
  X(99, Handle, clLinkProgram,                                                                     \
    (Handle c, u32 n, void *d, const char *o, u32 m, Handle *ps, void *f, void *u, int *e),        \
    (c, n, d, o, m, ps, f, u, e))                                                                  \
  X(123, Handle, clCreateCommandQueueWithProperties, (Handle c, Handle d, const u64 *p, int *e),   \
    (c, d, p, e))                                                                                  \
  X(134, int, clSetKernelArgSVMPointer, (Handle k, u32 at, void *p), (k, at, p))                   \
  X(135, int, clSetKernelExecInfo, (Handle k, u32 what, size_t n, void *v), (k, what, n, v))       \
  X(137, Handle, clCloneKernel, (Handle k, int *e), (k, e))                                        \
  X(138, Handle, clCreateProgramWithIL, (Handle c, void *il, size_t n, int *e), (c, il, n, e))

#define ONLY_CALLED(X)                                                                             \
  X(1, int, clGetPlatformInfo, QUERY, )                                                            \
  X(3, int, clGetDeviceInfo, QUERY, )                                                              \
  X(11, int, clReleaseCommandQueue, (Handle), )                                                    \
  X(18, int, clReleaseMemObject, (Handle), )                                                       \
  X(20, int, clGetMemObjectInfo, QUERY, )                                                          \
  X(21, int, clGetImageInfo, QUERY, )                                                              \
  X(25, int, clGetSamplerInfo, QUERY, )                                                            \
  X(39, int, clGetKernelInfo, QUERY, )                                                             \
  X(40, int, clGetKernelWorkGroupInfo, (Handle, Handle, u32, size_t, void *, size_t *), )          \
  X(42, int, clGetEventInfo, QUERY, )                                                              \
  X(43, int, clRetainEvent, (Handle), )                                                            \
  X(44, int, clReleaseEvent, (Handle), )                                                           \
  X(46, int, clFlush, (Handle), )                                                                  \
  X(50, int, clEnqueueCopyBuffer, (Handle, Handle, Handle, size_t, size_t, size_t, WAITS), )       \
  X(54, int, clEnqueueCopyImageToBuffer, (Handle, Handle, Handle, Sizes, Sizes, size_t, WAITS), )  \
  X(83, int, clSetMemObjectDestructorCallback, (Handle, void (*)(Handle, void *), void *), )

#define DECLARE(at, result, name, parameters, ...)                                                 \
  enum { name##_at = at };                                                                         \
  typedef result(*name##_type) parameters;
HOOKED(DECLARE) ONLY_CALLED(DECLARE)

/* Both need a Table called `next`. */
#define CL(name) ((name##_type)next[name##_at])
#define ASK(name, of, what, into) CL(name)(of, what, sizeof(into), &(into), NULL)

enum {
  TABLE_SIZE = 149,
  NO_PROFILING_INFO = -7, INVALID_VALUE = -30, INVALID_BINARY = -42,
  PLATFORM_VERSION = 0x901, PLATFORM_NAME = 0x902,
  DEVICE_UNITS = 0x1002, DEVICE_NAME = 0x102B, DEVICE_VENDOR = 0x102C, DRIVER_VERSION = 0x102D,
  DEVICE_VERSION = 0x102F, DEVICE_PLATFORM = 0x1031, DEVICE_C_VERSION = 0x103D,
  DEVICE_MAX_GROUP = 0x1004, DEVICE_BOARD_AMD = 0x4038,
  QUEUE_CONTEXT = 0x1090, QUEUE_DEVICE = 0x1091, QUEUE_PROPERTIES = 0x1093, PROFILING = 2,
  QUEUE_PROPERTY_LIST = 0x1098,
  BUFFER_TYPE = 0x10F0, IMAGE_3D = 0x10F2, FIRST_1D_IMAGE = 0x10F4,
  READ_WRITE = 1, USES_HOST_MEMORY = 1 << 3, HOST_CANNOT_READ = 1 << 7 | 1 << 9,
  MEM_TYPE = 0x1100, MEM_FLAGS = 0x1101, MEM_SIZE = 0x1102, MEM_PARENT = 0x1107,
  MEM_HOST_POINTER = 0x1103, MEM_OFFSET = 0x1108,
  IMAGE_FORMAT = 0x1110, IMAGE_PIXEL = 0x1111, IMAGE_WIDTH = 0x1114, IMAGE_HEIGHT = 0x1115,
  IMAGE_DEPTH = 0x1116, IMAGE_LAYERS = 0x1117,
  SAMPLER_NORMALIZED = 0x1152, SAMPLER_ADDRESSING = 0x1153, SAMPLER_FILTER = 0x1154,
  PROGRAM_DEVICES = 0x1163, PROGRAM_SOURCE = 0x1164, PROGRAM_BINARY_SIZES = 0x1165,
  PROGRAM_BINARIES = 0x1166,
  KERNEL_NAME = 0x1190, KERNEL_ARGS = 0x1191, KERNEL_PROGRAM = 0x1194, KERNEL_REQUIRED = 0x11B1,
  KERNEL_SVM_POINTERS = 0x11B6,
  EVENT_QUEUE = 0x11D0, EVENT_STATUS = 0x11D3, PROFILING_QUEUED = 0x1280,
  LAYER_VERSION = 0x4240,
};
