/* Prints the host's microseconds to set eight arguments and queue a launch: a median of batches. */
#include "device.h"
#include <time.h>

enum { BATCH = 50, BATCHES = 401 };

static int by_value(const void *a, const void *b) { return *(long *)a - *(long *)b; }

int main(void) {
  const char *text = "kernel void add(global int *a, global int *b, global int *c, int d, int e,"
                     " int f, int g, int h) { int i = get_global_id(0); a[i] = b[i] + c[i] + d; }";
  cl_device_id device = find_device();
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_program program = clCreateProgramWithSource(context, 1, &text, NULL, NULL);
  clBuildProgram(program, 0, NULL, "", NULL, NULL);
  cl_kernel kernel = clCreateKernel(program, "add", NULL);
  static int zeros[256];
  size_t items = 256, group = 64;
  cl_mem buffers[3];
  for (int at = 0; at < 3; at++)
    buffers[at] = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof zeros, zeros, NULL);
  long times[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    struct timespec a, b;
    clock_gettime(CLOCK_MONOTONIC, &a);
    for (int launch = 0; launch < BATCH; launch++) {
      for (int at = 0; at < 8; at++)
        clSetKernelArg(kernel, at, at < 3 ? sizeof(cl_mem) : 4, at < 3 ? &buffers[at] : (void *)&at);
      if (clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, &group, 0, NULL, NULL)) return 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &b);
    clFinish(queue);
    times[batch] = (b.tv_sec - a.tv_sec) * 1000000000 + b.tv_nsec - a.tv_nsec;
  }
  qsort(times, BATCHES, sizeof *times, by_value);
  printf("%.3f\n", times[BATCHES / 2] / 1e3 / BATCH);
}
