/* Some of CLBlast's routines. Prints a hash of their results. Takes the side of a matrix. */
#include "device.h"
#include <clblast_c.h>

#define CALL(routine, ...) if (CLBlast##routine(__VA_ARGS__, &queue, NULL)) return 1

int main(int argc, char **argv) {
  size_t n = atoi(argv[1]), bytes = n * n * sizeof(float);
  cl_device_id device = find_device();
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  float *data = malloc(bytes);
  cl_mem m[5];
  for (int at = 0; at < 5; at++) {
    for (size_t i = 0; i < n * n; i++) data[i] = rand() % 200 / 100.0f - 1;
    m[at] = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, data, NULL);
  }
  CLBlastLayout rows = CLBlastLayoutRowMajor;
  CLBlastTranspose no = CLBlastTransposeNo, yes = CLBlastTransposeYes;
  for (int round = 0; round < 3; round++) {
    CALL(Sgemm, rows, no, no, n, n, n, 0.01f, m[0], 0, n, m[1], 0, n, 0.5f, m[2], 0, n);
    CALL(Sgemm, rows, no, yes, 100, 60, 80, 1, m[0], 0, n, m[1], 0, n, 0, m[3], 0, n);
    CALL(Sgemv, rows, no, n, n, 1, m[0], 0, n, m[2], 0, 1, 0, m[3], n, 1);
    CALL(Saxpy, n * n, 0.25f, m[2], 0, 1, m[1], 0, 1);
    CALL(Sdot, n * n, m[3], 0, m[0], 0, 1, m[1], 0, 1);
    CALL(Somatcopy, rows, yes, n, n, 2, m[2], 0, n, m[4], 0, n);
  }
  for (int at = 1; at < 5; at++) {
    unsigned long hash = 0;
    clEnqueueReadBuffer(queue, m[at], CL_TRUE, 0, bytes, data, 0, NULL, NULL);
    for (size_t i = 0; i < bytes; i++) hash = hash * 131 + ((unsigned char *)data)[i];
    printf("%016lx\n", hash);
  }
}
