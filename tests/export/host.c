/* Prints what tuned.h chooses for each size, and runs the first if it is above 1.
 * Arguments: a driver version, then n T... */
#define CL_TARGET_OPENCL_VERSION 120
#include "tuned.h"
#include <stdlib.h>

static cl_device_id find(const char *driver) {
    cl_platform_id platforms[16];
    cl_device_id device;
    cl_uint count = 0, i;
    char version[256];
    clGetPlatformIDs(16, platforms, &count);
    for (i = 0; i < count; i++)
        if (!clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL) &&
            !clGetDeviceInfo(device, CL_DRIVER_VERSION, sizeof version, version, NULL) && !strcmp(version, driver))
            return device;
    exit(3);
}

static float last_output(cl_device_id device, const autotune_launch *launch, int n) {
    float two = 2, last = 0;
    const char *source = launch->source;
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    cl_mem y = clCreateBuffer(context, CL_MEM_READ_WRITE, launch->arg_bytes[0], NULL, NULL);
    cl_kernel kernel;
    clBuildProgram(program, 1, &device, launch->options, NULL, NULL);
    kernel = clCreateKernel(program, launch->kernel, NULL);
    clEnqueueFillBuffer(queue, y, &two, sizeof two, 0, launch->arg_bytes[0], 0, NULL, NULL);
    clSetKernelArg(kernel, 0, sizeof y, &y);
    clSetKernelArg(kernel, 1, sizeof y, &y);
    clSetKernelArg(kernel, 2, sizeof n, &n);
    clEnqueueNDRangeKernel(queue, kernel, launch->dimensions, NULL, launch->global_size,
                           launch->has_local_size ? launch->local_size : NULL, 0, NULL, NULL);
    clEnqueueReadBuffer(queue, y, CL_TRUE, (n - 1) * sizeof last, sizeof last, &last, 0, NULL, NULL);
    return last;
}

int main(int count, char **words) {
    cl_device_id device = find(words[1]);
    autotune_launch launch;
    int i;
    for (i = 2; i < count; i += 2) {
        if (autotune_scale(device, atoll(words[i]), words[i + 1], &launch)) {
            puts("none");
            continue;
        }
        printf("%s|%s|%zu|%zu|%u|%d\n", launch.match, launch.options, launch.global_size[0], launch.local_size[0],
               launch.batch_size, launch.batch_modifier);
        if (i == 2 && atoll(words[i]) > 1) printf("%g\n", last_output(device, &launch, atoi(words[i])));
    }
    return 0;
}
