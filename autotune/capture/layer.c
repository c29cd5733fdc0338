/* Sits between a program and its OpenCL driver. It records launches, or gives them the local sizes
   of a table; Python makes every decision. Without one of these it only forwards:

     AUTOTUNE_RECORD  the folder to write to, with AUTOTUNE_RECORD_LIMITS="bytes sizes refuse"
     AUTOTUNE_APPLY   the table's path, or its text, which starts with '#'. With AUTOTUNE_APPLY_VERBOSE,
                      each changed launch is named */

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "opencl.h"
#include "objects.h"
#include "programs.h"
#include "record.h"

/* A row is a build, a shape, the values that must be as they were, their hash, and a local size. */
static void read_table(const char *given) {
  FILE *file = *given == '#' ? fmemopen((void *)given, strlen(given), "r") : fopen(given, "re");
  for (char text[512]; file && fgets(text, sizeof text, file);) {
    u64 program, shape, pinned, hash;
    size_t local[3];
    if (sscanf(text, "%" SCNx64 " %" SCNx64 " %" SCNx64 " %" SCNx64 " %zu %zu %zu", &program, &shape,
               &pinned, &hash, local, local + 1, local + 2) != 7)
      continue;
    Object *row = lookup(ROW, mix_word(program, shape), 1);
    if (!row || !lookup(WANTED, program, 1)) break;
    row->hash = hash, row->row.pinned = pinned;
    memcpy(row->row.local, local, sizeof local);
  }
  if (file) fclose(file);
}

static void read_settings(void) {
  const char *table = getenv("AUTOTUNE_APPLY"), *into = getenv("AUTOTUNE_RECORD");
  const char *limits = getenv("AUTOTUNE_RECORD_LIMITS");
  if (into && *into && strlen(into) < PATH_MAX - 1) folder = strdup(into);
  if (folder && limits)
    sscanf(limits, "%" SCNu64 " %" SCNu64 " %d", &max_bytes, &max_sizes, &refuses_binaries);
  verbose = !!getenv("AUTOTUNE_APPLY_VERBOSE");
  if (table && !max_bytes) read_table(table); /* a capture is of the program's own launches */
  look_for_hidden_options(SEED);
  LOG("start", "%s", "");
}

static Handle new_kernel(Table next, Handle handle, Handle of) {
  Object *program = known(PROGRAM, of), *made = handle ? lookup(KERNEL, (uintptr_t)handle, 1) : NULL;
  if (!made) return handle;
  typeof(made->kernel) *it = &made->kernel;
  made->alive = 0;
  for (u32 at = 0; it->args && at < it->count; at++) free(it->args[at].value);
  free(it->args), free(it->name);
  *it = (typeof(*it)){.program = program ? program->program.id : 0};
  if (!folder && !lookup(WANTED, it->program, 0)) return handle;
  /* With hidden options only the binary says what the kernel does. */
  it->has_source = program && program->program.from_source && !hidden_options;
  if (ASK(clGetKernelInfo, handle, KERNEL_ARGS, it->count) ||
      !(it->args = calloc(it->count + 1, sizeof(Arg))) ||
      !(it->name = text_of(CL(clGetKernelInfo), handle, KERNEL_NAME)))
    return handle;
  made->hash = mix_text(SEED, it->name), made->alive = 1;
  return handle;
}

static void set_arg(Object *kernel, u32 at, Kind kind, size_t size, const void *value) {
  if (!kernel || at >= kernel->kernel.count) return;
  Arg *arg = &kernel->kernel.args[at];
  Handle handle = NULL;
  if (kind == VALUE && size == sizeof handle) memcpy(&handle, value, size);
  Object *object = handle ? known(MEMORY, handle) : NULL;
  if (handle && !object) object = known(SAMPLER, handle);
  if (object) kind = object->kind;
  if (kind == VALUE && folder) {
    if (size != arg->size || !arg->value) free(arg->value), arg->value = malloc(size + 1);
    if (arg->value) memcpy(arg->value, value, size);
    else kind = UNSET;
  } else if (arg->value) free(arg->value), arg->value = NULL;
  arg->kind = kind, arg->size = size, arg->object = object;
  arg->hash = object ? object->hash : kind == VALUE ? mix(SEED + at, value, size) : size;
}

/* All that makes two launches the same work, but for their data, values and global offset. */
static u64 shape_of(const Launch *it) {
  typeof(it->known->kernel) *kernel = &it->known->kernel;
  u64 hash = mix_word(it->device->hash, it->known->hash);
  for (u32 at = 0; at < it->rank; at++)
    hash = mix_word(mix_word(hash, it->global[at]), it->local ? it->local[at] + 1 : 0);
  for (const Arg *arg = kernel->args; arg < kernel->args + kernel->count; arg++) {
    hash = mix_word(hash, arg->kind == VALUE ? 0 : arg->hash + arg->kind);
    for (const Arg *other = kernel->args; arg->kind == MEMORY && other < arg; other++) {
      if (other->kind != MEMORY) continue;
      typeof(arg->object->memory) *a = &arg->object->memory, *b = &other->object->memory;
      if (a->root == b->root && a->offset < b->offset + b->size && b->offset < a->offset + a->size)
        hash = mix_word(mix_word(hash, other - kernel->args), a->offset - b->offset);
    }
  }
  return mix_word(hash, kernel->svm);
}

static Object *row_for(const Launch *it) {
  typeof(it->known->kernel) *kernel = &it->known->kernel;
  Object *row = lookup(ROW, mix_word(kernel->program, it->shape), 0);
  u64 hash = 0;
  for (u32 at = 0; row && at < kernel->count && at < 64; at++)
    if (row->row.pinned >> at & 1) hash ^= kernel->args[at].hash;
  return row && hash == row->hash ? row : NULL;
}

static int enqueue(Table next, const Launch *it, Sizes local, WAITS) {
  return folder ? record(next, it, local, waits, wait, event)
                : CL(clEnqueueNDRangeKernel)(it->queue, it->kernel, it->rank, it->offset, it->global,
                                             local, waits, wait, event);
}

static int on_clEnqueueNDRangeKernel(Table next, Handle queue, Handle kernel, u32 rank, Sizes offset,
                                     Sizes global, Sizes local, WAITS) {
  Launch it = {queue, kernel, rank, offset, global, local, known(KERNEL, kernel), NULL, 0};
  if (!it.known || rank < 1 || rank > 3 || !global || !waits != !wait ||
      !(it.device = device_of(next, queue)))
    return CL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, global, local, waits, wait, event);
  it.shape = shape_of(&it);
  Object *row = hidden_options ? NULL : row_for(&it);
  if (!row || enqueue(next, &it, row->row.local, waits, wait, event))
    return enqueue(next, &it, local, waits, wait, event);
  if (verbose && !atomic_exchange(&row->row.told, 1))
    fprintf(stderr, "autotune: %s runs with the local size %zu x %zu x %zu\n", it.known->kernel.name,
            row->row.local[0], row->row.local[1], row->row.local[2]);
  return 0;
}

static int on_clEnqueueTask(Table next, Handle queue, Handle kernel, WAITS) {
  static const size_t ONE[] = {1};
  if (!folder) return CL(clEnqueueTask)(queue, kernel, waits, wait, event);
  forwarding = clEnqueueNDRangeKernel_at;
  return on_clEnqueueNDRangeKernel(next, queue, kernel, 1, NULL, ONE, ONE, waits, wait, event);
}

static int on_clSetKernelArg(Table next, Handle kernel, u32 at, size_t size, const void *value) {
  int error = CL(clSetKernelArg)(kernel, at, size, value);
  if (!error) set_arg(known(KERNEL, kernel), at, value ? VALUE : LOCAL, size, value);
  return error;
}

static int on_clSetKernelArgSVMPointer(Table next, Handle kernel, u32 at, void *pointer) {
  int error = CL(clSetKernelArgSVMPointer)(kernel, at, pointer);
  if (!error) set_arg(known(KERNEL, kernel), at, SVM, 0, NULL);
  return error;
}

static int on_clSetKernelExecInfo(Table next, Handle handle, u32 what, size_t size, void *value) {
  Object *kernel = known(KERNEL, handle);
  if (kernel && what == KERNEL_SVM_POINTERS) kernel->kernel.svm = size > 0;
  return CL(clSetKernelExecInfo)(handle, what, size, value);
}

static Handle on_clCreateKernel(Table next, Handle program, const char *name, int *error) {
  return new_kernel(next, CL(clCreateKernel)(program, name, error), program);
}

static int on_clCreateKernelsInProgram(Table next, Handle program, u32 room, Handle *kernels,
                                       u32 *given) {
  u32 own = 0, *count = given ? given : &own;
  int error = CL(clCreateKernelsInProgram)(program, room, kernels, count);
  for (u32 at = 0; !error && kernels && at < *count; at++) new_kernel(next, kernels[at], program);
  return error;
}

static Handle on_clCloneKernel(Table next, Handle original, int *error) {
  Handle clone = CL(clCloneKernel)(original, error), program = NULL;
  if (clone) ASK(clGetKernelInfo, clone, KERNEL_PROGRAM, program);
  Object *old = known(KERNEL, original), *made = known(KERNEL, new_kernel(next, clone, program));
  for (u32 at = 0; old && made && at < made->kernel.count; at++) {
    const Arg *arg = &old->kernel.args[at];
    if (arg->value) set_arg(made, at, VALUE, arg->size, arg->value);
    else made->kernel.args[at] = *arg;
    made->kernel.svm = old->kernel.svm;
  }
  return clone;
}

static Handle on_clCreateProgramWithSource(Table next, Handle context, u32 count, void *texts,
                                           Sizes sizes, int *error) {
  return new_program(CL(clCreateProgramWithSource)(context, count, texts, sizes, error), 1, 0);
}

static Handle on_clCreateProgramWithBinary(Table next, Handle context, u32 count, void *devices,
                                           Sizes sizes, char **binaries, int *fates, int *error) {
  if (refuses_binaries) {
    for (u32 at = 0; fates && at < count; at++) fates[at] = INVALID_BINARY;
    if (error) *error = INVALID_BINARY;
    return NULL;
  }
  Handle made = CL(clCreateProgramWithBinary)(context, count, devices, sizes, binaries, fates, error);
  return made ? new_program(made, 0, hash_of_binaries(binaries, sizes, count)) : NULL;
}

static Handle on_clCreateProgramWithIL(Table next, Handle context, void *il, size_t size, int *error) {
  Handle made = CL(clCreateProgramWithIL)(context, il, size, error);
  return made ? new_program(made, 0, mix(SEED, il, size)) : NULL;
}

static int on_clBuildProgram(Table next, Handle program, u32 count, void *devices,
                             const char *options, void *notify, void *data) {
  identify(next, program, options);
  return CL(clBuildProgram)(program, count, devices, options, notify, data);
}

static int on_clCompileProgram(Table next, Handle handle, u32 count, void *devices,
                               const char *options, u32 headers, Handle *texts, void *names,
                               void *notify, void *data) {
  identify(next, handle, options);
  Object *program = known(PROGRAM, handle);
  for (u32 at = 0; program && texts && at < headers; at++) {
    char *text = text_of(CL(clGetProgramInfo), texts[at], PROGRAM_SOURCE);
    program->program.id = mix_text(program->program.id, text ? text : "");
    free(text);
  }
  return CL(clCompileProgram)(handle, count, devices, options, headers, texts, names, notify, data);
}

/* One unit that is linked without options is the build that it was compiled as. */
static Handle on_clLinkProgram(Table next, Handle context, u32 count, void *devices,
                               const char *options, u32 units, Handle *parts, void *notify,
                               void *data, int *error) {
  Handle made = CL(clLinkProgram)(context, count, devices, options, units, parts, notify, data, error);
  u64 id = options && *options ? mix_text(SEED, options) : 0;
  for (u32 at = 0; made && at < units; at++) {
    Object *part = known(PROGRAM, parts[at]);
    id = (id ? mix_word(id, at) : 0) + (part ? part->program.id : 1);
  }
  return new_program(made, 0, id);
}

static int on_clGetProgramInfo(Table next, Handle of, u32 what, size_t size, void *value, size_t *got) {
  int error = CL(clGetProgramInfo)(of, what, size, value, got);
  if (!error && max_bytes && value && what == PROGRAM_BINARIES) note_binaries(next, of, value);
  return error;
}

static Handle new_queue(Handle handle, u64 flags, const u64 *list) {
  Object *made = folder ? born(QUEUE, handle) : NULL;
  if (!made) return handle;
  size_t count = 0;
  while (list && list[count]) count += 2;
  free(made->queue.list);
  made->queue.list = list ? malloc((count + 1) * sizeof *list) : NULL;
  made->queue.list_size = made->queue.list ? (count + 1) * sizeof *list : 0;
  if (made->queue.list) memcpy(made->queue.list, list, made->queue.list_size);
  made->queue.profiled_by_us = !(flags & PROFILING);
  return handle;
}

static Handle on_clCreateCommandQueue(Table next, Handle context, Handle device, u64 flags, int *error) {
  u64 ours = folder ? flags | PROFILING : flags;
  return new_queue(CL(clCreateCommandQueue)(context, device, ours, error), flags, NULL);
}

static Handle on_clCreateCommandQueueWithProperties(Table next, Handle context, Handle device,
                                                    const u64 *given, int *error) {
  u64 list[64] = {QUEUE_PROPERTIES, PROFILING}, flags = 0, *to = list + 2;
  for (const u64 *at = given; at && *at && to < list + 62; at += 2)
    if (*at == QUEUE_PROPERTIES) list[1] |= flags = at[1];
    else *to++ = at[0], *to++ = at[1];
  const u64 *ours = folder ? list : given;
  return new_queue(CL(clCreateCommandQueueWithProperties)(context, device, ours, error), flags, given);
}

static int on_clGetCommandQueueInfo(Table next, Handle of, u32 what, size_t size, void *value,
                                    size_t *got) {
  Object *queue = folder ? known(QUEUE, of) : NULL;
  size_t ours;
  if (queue && what == QUEUE_PROPERTY_LIST && !CL(clGetCommandQueueInfo)(of, what, 0, NULL, &ours)) {
    if (value && size < queue->queue.list_size) return INVALID_VALUE;
    if (value && queue->queue.list) memcpy(value, queue->queue.list, queue->queue.list_size);
    if (got) *got = queue->queue.list_size;
    return 0;
  }
  int error = CL(clGetCommandQueueInfo)(of, what, size, value, got);
  if (!error && value && what == QUEUE_PROPERTIES && queue && queue->queue.profiled_by_us)
    *(u64 *)value &= ~(u64)PROFILING;
  return error;
}

static int on_clGetEventProfilingInfo(Table next, Handle of, u32 what, size_t size, void *value,
                                      size_t *got) {
  Handle handle = NULL;
  if (folder) ASK(clGetEventInfo, of, EVENT_QUEUE, handle);
  Object *queue = handle ? known(QUEUE, handle) : NULL;
  if (queue && queue->queue.profiled_by_us) return NO_PROFILING_INFO;
  return CL(clGetEventProfilingInfo)(of, what, size, value, got);
}

static Handle on_clCreateUserEvent(Table next, Handle context, int *error) {
  Handle made = CL(clCreateUserEvent)(context, error);
  open_user_events += !!made;
  return made;
}

static int on_clSetUserEventStatus(Table next, Handle event, int status) {
  int error = CL(clSetUserEventStatus)(event, status);
  open_user_events -= !error;
  return error;
}

/* The program may have waited for launches, which can then be written out. */
#define waited(next, result) ({ typeof(result) kept = result; drain(64); kept; })
#define ALL(...) __VA_ARGS__
#define FOLLOW(by, at, result, name, parameters, arguments)                                        \
  static result on_##name(Table next, ALL parameters) { return by(next, CL(name) arguments); }
#define AS_MEMORY(...) FOLLOW(new_memory, __VA_ARGS__)
#define AS_SAMPLER(...) FOLLOW(new_sampler, __VA_ARGS__)
#define AS_WAIT(...) FOLLOW(waited, __VA_ARGS__)
MAKE_MEMORY(AS_MEMORY) MAKE_SAMPLERS(AS_SAMPLER) MAY_WAIT(AS_WAIT)

#include "routes.h"
