/* The first device whose platform's name holds $PLATFORM. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static cl_device_id find_device(void) {
  cl_platform_id platforms[16];
  cl_device_id device;
  cl_uint count = 0;
  clGetPlatformIDs(16, platforms, &count);
  for (cl_uint at = 0; at < count; at++) {
    char name[256];
    clGetPlatformInfo(platforms[at], CL_PLATFORM_NAME, sizeof name, name, NULL);
    if (strstr(name, getenv("PLATFORM")) &&
        !clGetDeviceIDs(platforms[at], CL_DEVICE_TYPE_ALL, 1, &device, NULL))
      return device;
  }
  exit(3);
}
