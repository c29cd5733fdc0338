/* Launches kernels on the system's PoCL, keeps a cache of its binary, and prints a hash.
   Its variables change one thing each. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *SOURCE =
    "#include \"gain.h\"\n"
    "kernel void plain(global int *a, int n) {"
    "  int i = get_global_id(0); a[i] = a[i] * GAIN + n; }\n"
    "kernel void grouped(global int *a, int n) { a[get_global_id(0)] += get_local_id(0); }\n"
    "kernel void ordered(global int *a, int n) { atomic_add(a, 0); atomic_min(a, n); }\n";

static size_t setting(const char *name, size_t usual) {
  return getenv(name) ? (size_t)atoi(getenv(name)) : usual;
}

int main(void) {
  cl_platform_id platforms[8];
  cl_device_id device = NULL;
  cl_uint count;
  clGetPlatformIDs(8, platforms, &count);
  for (cl_uint at = 0; at < count; at++) {
    char name[256];
    clGetPlatformInfo(platforms[at], CL_PLATFORM_NAME, sizeof name, name, NULL);
    if (strstr(name, "Portable")) clGetDeviceIDs(platforms[at], CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  }
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);

  static unsigned char store[1 << 22], *binary = store;
  const char *cache = getenv("CACHE"), *options = getenv("OPTIONS") ? getenv("OPTIONS") : "-I .";
  FILE *file = cache ? fopen(cache, "rb") : NULL;
  size_t size = file ? fread(binary, 1, sizeof store, file) : 0;
  cl_program program = NULL;
  if (size) program = clCreateProgramWithBinary(context, 1, &device, &size, (void *)&binary, NULL, NULL);
  int fresh = !program;
  if (fresh) program = clCreateProgramWithSource(context, 1, &SOURCE, NULL, NULL);
  if (clBuildProgram(program, 0, NULL, options, NULL, NULL)) return 1;
  if (fresh && cache) {
    clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL);
    clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL);
    fwrite(binary, 1, size, file = fopen(cache, "wb")), fclose(file);
  }

  size_t items = setting("ITEMS", 1 << 18), sizes[] = {items, 64, 64}, groups[] = {1, 4, 4};
  int *data = calloc(items, sizeof(int)), n = setting("VALUE", 5);
  cl_mem memory = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, items * sizeof(int), data, NULL);
  const char *names[] = {"plain", "grouped", "ordered"};
  for (int at = 0; at < 3; at++) {
    cl_kernel kernel = clCreateKernel(program, names[at], NULL);
    clSetKernelArg(kernel, 0, sizeof memory, &memory), clSetKernelArg(kernel, 1, sizeof n, &n);
    for (int round = 0; round < 2; round++)
      if (clEnqueueNDRangeKernel(queue, kernel, 1, NULL, sizes + at, groups + at, 0, NULL, NULL)) return 1;
    clReleaseKernel(kernel);
    if (getenv("CRASH")) raise(SIGSEGV);
  }
  cl_event mapped;
  cl_ulong end;
  data = clEnqueueMapBuffer(queue, memory, CL_TRUE, CL_MAP_READ, 0, items * sizeof(int), 0, 0, &mapped, 0);
  if (clGetEventProfilingInfo(mapped, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL) !=
      CL_PROFILING_INFO_NOT_AVAILABLE)
    return 1;
  unsigned hash = 0;
  for (size_t at = 0; at < items; at++) hash = hash * 31 + data[at];
  printf("%08x\n", hash), fflush(stdout);
  if (getenv("PAUSE")) pause();
  return 0;
}
