/* For each size, prints the key, the verdict and the candidates of a kernel of (y, x, n), or of a
 * pipeline that has the scratch t too. It follows host.c's `find`. Arguments: a driver version, then n... */
#ifdef PIPELINE
#define CANDIDATE(number, step) AUTOTUNE_CANDIDATE(scale, device, n, number, step, &launch)
#else
#define CANDIDATE(number, step) AUTOTUNE_CANDIDATE(scale, device, n, number, &launch)
#endif
#include <time.h>

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_mem x, y, t;
static int n;

static double run(void *programs, const AUTOTUNE_TRIAL *trial) {
    cl_program *program = (cl_program *)programs + trial->number;
    autotune_launch launch;
    cl_uint step = 0, i;
    clock_t start; /* of the processor, which other programs do not disturb */
    double taken;
    if (CANDIDATE(trial->number, 0)) return -1;
    if (!*program) {
        *program = clCreateProgramWithSource(context, 1, &launch.source, NULL, NULL);
        if (clBuildProgram(*program, 1, &device, launch.options, NULL, NULL)) exit(4);
    }
    clEnqueueFillBuffer(queue, y, &trial->poison, 1, 0, n * sizeof(float), 0, NULL, NULL);
    clEnqueueFillBuffer(queue, t, &trial->poison, 1, 0, n * sizeof(float), 0, NULL, NULL);
    clFinish(queue);
    for (start = clock(); trial->launch && step < launch.steps; step++) {
        cl_kernel kernel;
        if (CANDIDATE(trial->number, step)) exit(5);
        kernel = clCreateKernel(*program, launch.kernel, NULL);
        for (i = 0; i < 2; i++)
            clSetKernelArg(kernel, i, sizeof x, *launch.arg_name[i] == 'x' ? &x : *launch.arg_name[i] == 'y' ? &y : &t);
        clSetKernelArg(kernel, 2, sizeof n, &n);
        if (clEnqueueNDRangeKernel(queue, kernel, 1, NULL, launch.global_size,
                                   launch.has_local_size ? launch.local_size : NULL, 0, NULL, NULL)) exit(6);
        clReleaseKernel(kernel);
    }
    clFinish(queue);
    taken = (double)(clock() - start);
    return clEnqueueReadBuffer(queue, y, CL_TRUE, 0, n * sizeof(float), trial->output, 0, NULL, NULL) ? -1 : taken;
}

int main(int count, char **words) {
    static float data[10000];
    int at, number;
    for (at = 0; at < 10000; at++) data[at] = (float)at + 1;
    device = find(words[1]);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    x = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof data, data, NULL);
    y = clCreateBuffer(context, 0, sizeof data, NULL, NULL), t = clCreateBuffer(context, 0, sizeof data, NULL, NULL);
    for (at = 2; at < count; at++) {
        cl_program programs[AUTOTUNE_CANDIDATES] = {0};
        AUTOTUNE_OUTPUT output = {0, AUTOTUNE_FLOAT, 0};
        autotune_launch launch;
        output.bytes = (n = atoi(words[at])) * sizeof(float);
        printf("%llx|%d", AUTOTUNE_KEY(scale, device, n), AUTOTUNE_PICK(run, programs, &output, 1));
        for (number = 0; !CANDIDATE(number, 0); number++) printf("|%s %s", launch.match, launch.options);
        puts("");
    }
    return 0;
}
