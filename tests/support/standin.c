/* A driver that stands in for hardware we lack. It is the system's PoCL with some calls replaced.
 *
 * STANDIN_AS      mali or adreno: the names, extensions and limits that it reports
 * STANDIN_ARM     Mali's scheduling capabilities, 23 unless set: 2 takes a batch size, 4 a modifier,
 *                 and 16 -fregister-allocation
 * STANDIN_GROUP   every built kernel's limit of work items in a group
 * STANDIN_API     its OpenCL version, and STANDIN_C that of its OpenCL C; both 1.2 unless set
 * STANDIN_LOG     a file that gets a line for each build, launch and vendor call
 * STANDIN_TIMER   a factor for every event time
 * STANDIN_UNTIMED refuse a queue with profiling
 * STANDIN_HALVE   a seed: the clock halves at random, half of the time, for seconds
 * STANDIN_EXIT    abort in the exit handlers
 * -DFAULT=n       1: crash in the build; 2: hang in it; 3: fail in the event's status, and poison
 *                 the context; 4: allow only 8 work items in a group; 5: stall in the first launch of
 *                 any process, which makes the file STANDIN_STALL
 */
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static cl_icd_dispatch real;
static cl_platform_id platform;
static cl_program faulty[6][256];
static int faulty_count[6], poisoned, stalled;
static struct { cl_event first, second; } doubled[1024];
static unsigned doubled_count;

static int as(const char *name) { return !strcmp(getenv("STANDIN_AS") ?: "mali", name); }

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int arm_can(int bit) { return as("mali") ? setting("STANDIN_ARM", 23) & bit : 0; }

static void note(const char *format, ...) {
    FILE *file = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : NULL;
    va_list values;
    if (!file) return;
    va_start(values, format);
    vfprintf(file, format, values);
    va_end(values);
    fclose(file);
}

static cl_int give(const void *value, size_t size, size_t room, void *into, size_t *size_out) {
    if (size_out) *size_out = size;
    if (into && room < size) return CL_INVALID_VALUE;
    if (into) memcpy(into, value, size);
    return CL_SUCCESS;
}
#define TEXT(text) give(text, strlen(text) + 1, room, into, size)
#define NUMBER(type, number) give(&(type){number}, sizeof(type), room, into, size)

static cl_int platform_info(cl_platform_id p, cl_platform_info what, size_t room, void *into, size_t *size) {
    if (what == CL_PLATFORM_NAME) return TEXT(as("mali") ? "ARM Platform" : "QUALCOMM Snapdragon(TM)");
    return real.clGetPlatformInfo(p, what, room, into, size);
}

static cl_int device_info(cl_device_id d, cl_device_info what, size_t room, void *into, size_t *size) {
    char version[64], language[64];
    snprintf(version, sizeof version, "OpenCL %s v1.g13p0-01eac0.standin", getenv("STANDIN_API") ?: "1.2");
    snprintf(language, sizeof language, "OpenCL C %s PoCL", getenv("STANDIN_C") ?: "1.2");
    switch (what) {
    case CL_DEVICE_NAME: return TEXT(as("mali") ? "Mali-G610 r0p0" : "QUALCOMM Adreno(TM) 750");
    case CL_DEVICE_VERSION: return TEXT(version);
    case CL_DEVICE_OPENCL_C_VERSION: return TEXT(language);
    case CL_DEVICE_TYPE: return NUMBER(cl_device_type, CL_DEVICE_TYPE_GPU);
    case CL_DEVICE_MAX_CLOCK_FREQUENCY: return NUMBER(cl_uint, 5);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE: return NUMBER(size_t, 256);
    case CL_DEVICE_PROFILING_TIMER_RESOLUTION: return NUMBER(size_t, 1000);
    case CL_DEVICE_EXTENSIONS:
        return TEXT(as("mali") ? "cl_arm_scheduling_controls" : "cl_qcom_perf_hint cl_qcom_priority_hint");
    case 0x41E4: return as("mali") ? NUMBER(cl_ulong, arm_can(~0)) : CL_INVALID_VALUE;
    }
    return real.clGetDeviceInfo(d, what, room, into, size);
}

static cl_context create_context(const cl_context_properties *given, cl_uint count, const cl_device_id *devices,
                                 void (*notify)(const char *, const void *, size_t, void *), void *data, cl_int *status) {
    for (; given && *given; given += 2)
        if (given[0] != CL_CONTEXT_PLATFORM) note("hint %lx %lx\n", given[0], given[1]);
    return real.clCreateContext(NULL, count, devices, notify, data, status);
}

static cl_command_queue create_queue(cl_context context, cl_device_id d, cl_command_queue_properties given, cl_int *status) {
    if (!getenv("STANDIN_UNTIMED") || !given) return real.clCreateCommandQueue(context, d, given, status);
    *status = CL_INVALID_QUEUE_PROPERTIES;
    return NULL;
}

static cl_command_queue create_queue_with(cl_context context, cl_device_id d, const cl_queue_properties *given, cl_int *status) {
    return create_queue(context, d, given && given[0] == CL_QUEUE_PROPERTIES ? given[1] : 0, status);
}

static cl_int exec_info(cl_kernel kernel, cl_kernel_exec_info what, size_t size, const void *value) {
    if (!arm_can(what == 0x41E5 ? 2 : what == 0x41E6 ? 4 : 0) || size != sizeof(cl_int)) return CL_INVALID_VALUE;
    if (what == 0x41E6 && !arm_can(2) && abs(*(const cl_int *)value) > 31) return CL_INVALID_VALUE;
    note("%s %d\n", what == 0x41E5 ? "batch" : "modifier", *(const cl_int *)value);
    return CL_SUCCESS;
}

static cl_int build(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                    void (*notify)(cl_program, void *), void *data) {
    const char *mark = strstr(options, "-DFAULT=");
    int fault = mark ? atoi(mark + 8) : 0;
    size_t length = 0;
    real.clGetProgramInfo(program, CL_PROGRAM_SOURCE, 0, NULL, &length);
    note("%s %s\n", length > 1 ? "build" : "load", options);
    char kept[8192], *registers;
    snprintf(kept, sizeof kept, "%s", options);
    if ((registers = strstr(kept, "-fregister-allocation="))) {
        if (length <= 1 || !arm_can(16)) return CL_INVALID_BUILD_OPTIONS;
        memset(registers, ' ', strcspn(registers, " "));
    }
    if (fault == 1) abort();
    while (fault == 2) pause();
    for (int other = 0; other < 6; other++) /* a freed program's address comes back */
        for (int i = 0; i < 256; i++)
            if (faulty[other][i] == program) faulty[other][i] = NULL;
    faulty[fault][faulty_count[fault]++ % 256] = program;
    return real.clBuildProgram(program, count, devices, kept, notify, data);
}

static int has_fault(cl_kernel kernel, int fault) {
    cl_program program;
    real.clGetKernelInfo(kernel, CL_KERNEL_PROGRAM, sizeof program, &program, NULL);
    for (int i = 0; i < 256; i++)
        if (faulty[fault][i] == program) return 1;
    return 0;
}

static size_t group_limit(cl_kernel kernel) { return has_fault(kernel, 4) ? 8 : setting("STANDIN_GROUP", 256); }

static cl_int group_info(cl_kernel kernel, cl_device_id d, cl_kernel_work_group_info what, size_t room, void *into, size_t *size) {
    if (what == CL_KERNEL_WORK_GROUP_SIZE) return NUMBER(size_t, group_limit(kernel));
    return real.clGetKernelWorkGroupInfo(kernel, d, what, room, into, size);
}

static int clock_is_halved(void) {
    struct timespec now;
    if (!getenv("STANDIN_HALVE")) return 0;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t bits = (now.tv_sec * 1000 + now.tv_nsec / 1000000) / 700 + 7919 * atol(getenv("STANDIN_HALVE"));
    for (int i = 0; i < 3; i++) bits = (bits ^ bits >> 31) * 0x9E3779B97F4A7C15u;
    return bits >> 63;
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t *offset, const size_t *global,
                     const size_t *local, cl_uint waits, const cl_event *wait_for, cl_event *event) {
    cl_event first = NULL;
    note("launch %zu\n", local ? local[0] : 0);
    size_t items = 1;
    for (cl_uint axis = 0; local && axis < rank; axis++) items *= local[axis];
    if (items > group_limit(kernel)) return CL_INVALID_WORK_GROUP_SIZE;
    poisoned |= has_fault(kernel, 3);
    if (has_fault(kernel, 5) && fopen(getenv("STANDIN_STALL"), "wx")) stalled = 1;
    /* At half the clock, a launch is two launches; so the kernel must not work in place. */
    if (clock_is_halved()) real.clEnqueueNDRangeKernel(queue, kernel, rank, offset, global, local, waits, wait_for, &first);
    cl_int status = real.clEnqueueNDRangeKernel(queue, kernel, rank, offset, global, local, waits, wait_for, event);
    unsigned at = doubled_count++ % 1024;
    if (doubled[at].first) real.clReleaseEvent(doubled[at].first);
    doubled[at].first = first, doubled[at].second = status ? NULL : *event;
    return status;
}

static cl_int event_info(cl_event event, cl_event_info what, size_t room, void *into, size_t *size) {
    while (stalled) pause();
    if (poisoned && what == CL_EVENT_COMMAND_EXECUTION_STATUS) return NUMBER(cl_int, CL_OUT_OF_RESOURCES);
    return real.clGetEventInfo(event, what, room, into, size);
}

static cl_int profiling_info(cl_event event, cl_profiling_info what, size_t room, void *into, size_t *size) {
    for (unsigned back = 1; back <= 1024 && what != CL_PROFILING_COMMAND_END; back++)
        if (doubled[(doubled_count - back) % 1024].second == event) {
            event = doubled[(doubled_count - back) % 1024].first ?: event;
            break;
        }
    cl_int status = real.clGetEventProfilingInfo(event, what, room, into, size);
    if (into && getenv("STANDIN_TIMER")) *(cl_ulong *)into *= atof(getenv("STANDIN_TIMER"));
    return status;
}

__attribute__((destructor)) static void at_exit(void) {
    if (getenv("STANDIN_EXIT")) abort();
}

cl_int clIcdGetPlatformIDsKHR(cl_uint room, cl_platform_id *platforms, cl_uint *count) {
    if (!platform) {
        void *(*find)(const char *) = dlsym(dlopen(POCL, RTLD_NOW), "clGetExtensionFunctionAddress");
        ((cl_int (*)(cl_uint, cl_platform_id *, cl_uint *))find("clIcdGetPlatformIDsKHR"))(1, &platform, NULL);
        cl_icd_dispatch *table = *(cl_icd_dispatch **)platform;
        uintptr_t page = (uintptr_t)table & -(uintptr_t)getpagesize();
        mprotect((void *)page, (uintptr_t)(table + 1) - page, PROT_READ | PROT_WRITE);
        real = *table;
        table->clGetPlatformInfo = platform_info;
        table->clGetDeviceInfo = device_info;
        table->clCreateContext = create_context;
        table->clCreateCommandQueue = create_queue;
        table->clCreateCommandQueueWithProperties = create_queue_with;
        table->clSetKernelExecInfo = exec_info;
        table->clBuildProgram = build;
        table->clGetKernelWorkGroupInfo = group_info;
        table->clEnqueueNDRangeKernel = launch;
        table->clGetEventInfo = event_info;
        table->clGetEventProfilingInfo = profiling_info;
    }
    if (platforms) *platforms = platform;
    if (count) *count = 1;
    return CL_SUCCESS;
}

void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clGetPlatformInfo")) return platform_info;
    return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : clIcdGetPlatformIDsKHR;
}
