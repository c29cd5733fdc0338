/* Recording launches: their times, and for the first of each shape its memory before and after.

   Nothing here blocks on the device. A launch may wait for a user event that the program sets only
   later, so reads are queued around it, and written out once they are seen to have ended. */

enum { NPY_HEADER = 128, SPARE_DISK = 64 << 10, PATIENCE_MS = 2000 };

typedef struct {
  Handle queue, kernel;
  u32 rank;
  Sizes offset, global, local;
  Object *known, *device;
  u64 shape; /* a hash of the kernel's name, the device, and every size */
} Launch;

typedef struct { char *data; Handle stage; } Side;
typedef struct { size_t size; Side before, after; } Copy;

typedef struct Pending {
  struct Pending *next;
  Table table;
  Handle context, device, queue, kernel_event, last; /* `last` ends after all that we have queued for it */
  u64 key, host[2];
  size_t local[3];
  u32 rank, count;
  Copy *copies; /* one for each argument, if this launch is the one that is copied */
  int failed;
} Pending;

static pthread_mutex_t pending_lock = PTHREAD_MUTEX_INITIALIZER;
static Pending *first_pending, *last_pending;
static _Atomic int open_user_events;

static int status_of(Table next, Handle event) {
  int status = -1;
  ASK(clGetEventInfo, event, EVENT_STATUS, status);
  return status;
}

/* On a queue of our own, as the program's may be waiting. */
static void unstage(Table next, Pending *it, Side *side, size_t size) {
  if (!side->stage) return;
  Handle queue = it->failed ? NULL : CL(clCreateCommandQueue)(it->context, it->device, 0, NULL);
  it->failed = !queue || CL(clEnqueueReadBuffer)(queue, side->stage, 1, 0, size, side->data, 0, 0, 0);
  if (queue) CL(clReleaseCommandQueue)(queue);
  CL(clReleaseMemObject)(side->stage);
}

static void save_copies(Table next, Pending *it) {
  int saved = 1;
  for (u32 at = 0; at < it->count; at++) {
    Copy *copy = &it->copies[at];
    char *before = copy->before.data, *after = copy->after.data;
    unstage(next, it, &copy->before, copy->size), unstage(next, it, &copy->after, copy->size);
    if (copy->size && !it->failed && saved) {
      saved = save(before, copy->size, NPY_HEADER, "%016" PRIx64 ".%u.before", it->key, at);
      if (saved && memcmp(before, after, copy->size))
        saved = save(after, copy->size, NPY_HEADER, "%016" PRIx64 ".%u.after", it->key, at);
    }
    free(before), free(after);
  }
  free(it->copies);
  LOG("copied", ",\"key\":" ID ",\"fate\":\"%s\"", it->key,
      it->failed ? "failed" : saved ? "saved" : "disk");
}

static void log_launch(Pending *it) {
  Table next = it->table;
  Line line;
  begin(&line, "launch");
  PUT(&line, ",\"key\":" ID ",\"queue\":%" PRIuPTR ",\"host\":[%" PRIu64 ",%" PRIu64 "],\"times\":[",
      it->key, (uintptr_t)it->queue, it->host[0], it->host[1]);
  int outer = forwarding;
  forwarding = clGetEventProfilingInfo_at; /* or the inner route would hide the times from us */
  for (u32 at = 0; at < 4; at++) {
    u64 time = 0;
    ASK(clGetEventProfilingInfo, it->kernel_event, PROFILING_QUEUED + at, time);
    PUT(&line, "%s%" PRIu64, at ? "," : "", time);
  }
  forwarding = outer;
  PUT(&line, "]");
  put_sizes(&line, "local", it->local, it->rank);
  end(&line);
}

static int settle(Pending *it) {
  Table next = it->table;
  int status = it->last ? status_of(next, it->last) : -1;
  if (status > 0) return 0;
  it->failed |= status;
  if (it->copies) save_copies(next, it);
  if (it->kernel_event) log_launch(it), CL(clReleaseEvent)(it->kernel_event);
  if (it->last) CL(clReleaseEvent)(it->last);
  free(it);
  return 1;
}

/* No lock is held during a call of the driver, whose callbacks may launch kernels too. */
static Pending *take_pending(Pending **last) {
  pthread_mutex_lock(&pending_lock);
  Pending *first = first_pending;
  *last = last_pending, first_pending = last_pending = NULL;
  pthread_mutex_unlock(&pending_lock);
  return first;
}

static void add_pending(Pending *first, Pending *last) {
  pthread_mutex_lock(&pending_lock);
  *(last_pending ? &last_pending->next : &first_pending) = first;
  last_pending = last;
  pthread_mutex_unlock(&pending_lock);
}

/* Writes out the launches that have ended, and gives up after so many that have not. */
static void drain(int patience) {
  if (!folder) return;
  Pending *last, *first = take_pending(&last), **link = &first, *kept = NULL;
  while (*link && patience) {
    Pending *it = *link, *after = it->next;
    if (settle(it)) *link = after;
    else kept = it, link = &it->next, patience--;
  }
  if (first) add_pending(first, *link ? last : kept);
}

static void at_exit(void) {
  drain(INT_MAX);
  for (Pending *last, *it = take_pending(&last); it; it = it->next)
    if (it->kernel_event) log_launch(it);
}

static void after_fork(void) {
  pthread_mutex_init(&pending_lock, NULL);
  first_pending = last_pending = NULL;
}

/* At the first launch, so that `at_exit` runs before the driver's own handlers. */
static void watch_process(void) { atexit(at_exit), pthread_atfork(NULL, NULL, after_fork); }

/* Makes `event` the one that the next of our commands waits for. */
static int then(Table next, Pending *it, int error, Handle *event) {
  if (error) return it->failed = error;
  if (it->last) CL(clReleaseEvent)(it->last);
  it->last = *event;
  return 0;
}

#define AFTER_LAST it->last ? 1 : waits, it->last ? &it->last : wait, &event

/* A driver's read may block even if asked not to, so where we must not wait, memory is first copied on
   the device. So is memory that the host may not read. */
static void read_memory(Table next, Pending *it, Object *of, Side *into, int staged, u32 waits,
                        const Handle *wait) {
  static const size_t ZERO[3];
  Handle memory = (Handle)(uintptr_t)of->key, queue = it->queue, event;
  size_t size = of->memory.size, *region = of->memory.region;
  int image = of->memory.type != BUFFER_TYPE, error = 0;
  u64 flags = 0;
  ASK(clGetMemObjectInfo, memory, MEM_FLAGS, flags);
  if (!staged && !(flags & HOST_CANNOT_READ))
    error = image ? CL(clEnqueueReadImage)(queue, memory, 0, ZERO, region, 0, 0, into->data, AFTER_LAST)
                  : CL(clEnqueueReadBuffer)(queue, memory, 0, 0, size, into->data, AFTER_LAST);
  else if ((into->stage = CL(clCreateBuffer)(it->context, READ_WRITE, size, NULL, &error)))
    error = image ? CL(clEnqueueCopyImageToBuffer)(queue, memory, into->stage, ZERO, region, 0, AFTER_LAST)
                  : CL(clEnqueueCopyBuffer)(queue, memory, into->stage, 0, 0, size, AFTER_LAST);
  then(next, it, error, &event);
}

static void put_arg(Line *line, const Arg *arg) {
  static const char *const KINDS[] = {"unset", "value", "local", "svm", "memory", "sampler"};
  const Object *it = arg->object;
  PUT(line, ",{\"kind\":\"%s\",\"hash\":" ID ",\"size\":%zu", KINDS[arg->kind], arg->hash,
      arg->kind == MEMORY ? it->memory.size : arg->size);
  if (arg->kind == VALUE) put_bytes(line, "value", arg->value, arg->size);
  if (arg->kind == SAMPLER)
    PUT(line, ",\"sampler\":[%u,%u,%u]", it->sampler.normalized, it->sampler.addressing,
        it->sampler.filter);
  if (arg->kind == MEMORY) {
    PUT(line, ",\"root\":%" PRIuPTR ",\"offset\":%zu,\"image\":[%u,%u,%u]", (uintptr_t)it->memory.root,
        it->memory.offset, it->memory.type, it->memory.format.order, it->memory.format.type);
    put_sizes(line, "region", it->memory.region, 3);
  }
  PUT(line, "}");
}

/* Why the launch's memory is not copied, or NULL if it is. */
static const char *make_copies(const Launch *launch, Pending *it) {
  typeof(launch->known->kernel) *kernel = &launch->known->kernel;
  u64 total = 0;
  for (u32 at = 0; at < kernel->count; at++) {
    const Arg *arg = &kernel->args[at];
    if (arg->kind == SVM || kernel->svm) return "svm";
    if (arg->kind == UNSET || (arg->kind == MEMORY && !arg->object->alive)) return "unset";
    total += arg->kind == MEMORY ? arg->object->memory.size : 0;
  }
  if (total > max_bytes) return "large";
  Object *family = lookup(SEEN, mix_word(kernel->program, launch->known->hash), 1);
  if (!family || (u64)family->seen.sizes++ >= max_sizes) return "many";
  struct statvfs disk;
  if (statvfs(folder, &disk) || (u64)disk.f_bavail * disk.f_frsize < 2 * total + SPARE_DISK)
    return "disk";
  char path[PATH_MAX + 64]; /* of several processes, the first makes the copy */
  snprintf(path, sizeof path, "%s/%016" PRIx64 ".claim", folder, it->key);
  if (mkdir(path, 0777)) return errno == EEXIST ? "elsewhere" : "disk";
  if (!(it->copies = calloc(kernel->count + 1, sizeof(Copy)))) return "memory";
  for (it->count = 0; it->count < kernel->count; it->count++) {
    const Arg *arg = &kernel->args[it->count];
    Copy *copy = &it->copies[it->count];
    if (arg->kind != MEMORY) continue;
    copy->size = arg->object->memory.size;
    copy->before.data = malloc(copy->size), copy->after.data = malloc(copy->size);
    it->failed |= !copy->before.data || !copy->after.data;
  }
  return NULL;
}

static void describe(Table next, const Launch *launch, Pending *it) {
  typeof(launch->known->kernel) *kernel = &launch->known->kernel;
  const char *skipped = max_bytes ? make_copies(launch, it) : "trace";
  size_t required[3] = {0};
  it->device = (Handle)(uintptr_t)launch->device->key;
  ASK(clGetCommandQueueInfo, it->queue, QUEUE_CONTEXT, it->context);
  CL(clGetKernelWorkGroupInfo)(launch->kernel, it->device, KERNEL_REQUIRED, sizeof required, required, NULL);
  Line line;
  begin(&line, "shape");
  PUT(&line, ",\"key\":" ID ",\"program\":" ID ",\"shape\":" ID ",\"device\":" ID, it->key,
      kernel->program, launch->shape, launch->device->hash);
  PUT(&line, ",\"fate\":\"%s\",\"required\":%zu", skipped ? skipped : "unfinished", required[0]);
  put_text(&line, "kernel", kernel->name);
  put_sizes(&line, "offset", launch->offset, launch->rank);
  put_sizes(&line, "global", launch->global, launch->rank);
  put_sizes(&line, "local", launch->local, launch->rank);
  PUT(&line, ",\"args\":[null");
  for (u32 at = 0; at < kernel->count; at++) put_arg(&line, &kernel->args[at]);
  PUT(&line, "]");
  end(&line);
  u64 code = mix_word(kernel->program, launch->device->hash);
  Object *saved = skipped || kernel->has_source ? NULL : lookup(SEEN, code, 1);
  if (saved && !saved->seen.claimed++)
    save_binary(next, launch->kernel, kernel->program, launch->device);
}

/* Whether this is the first launch of its shape. Of later ones, notes the values that differ. */
static int is_first(const Launch *launch, u64 key) {
  typeof(launch->known->kernel) *kernel = &launch->known->kernel;
  Object *seen = lookup(SEEN, key, 1);
  u32 count = kernel->count < 64 ? kernel->count : 64;
  int expected = 0;
  if (seen && atomic_compare_exchange_strong(&seen->seen.claimed, &expected, 1)) {
    if (!(seen->seen.first = calloc(count + 1, sizeof(u64)))) return 1;
    for (u32 at = 0; at < count; at++) seen->seen.first[at] = kernel->args[at].hash;
    return seen->seen.claimed = 2;
  }
  u64 varied = 0;
  for (u32 at = 0; expected == 2 && at < count; at++)
    varied |= (u64)(seen->seen.first[at] != kernel->args[at].hash) << at;
  if (varied && varied & ~atomic_fetch_or(&seen->seen.varied, varied))
    LOG("varied", ",\"key\":" ID ",\"args\":%" PRIu64, key, varied);
  return 0;
}

/* So that the program cannot change the memory, or die, before we have it. */
static void linger(Table next, Pending *it, u32 waits, const Handle *wait) {
  for (u32 at = 0; at < waits; at++) {
    Handle queue = NULL;
    if (!ASK(clGetEventInfo, wait[at], EVENT_QUEUE, queue) && queue) CL(clFlush)(queue);
  }
  CL(clFlush)(it->queue);
  u64 deadline = now() + PATIENCE_MS * (u64)1000000;
  while (status_of(next, it->last) > 0 && now() < deadline) usleep(200);
}

static int record(Table next, const Launch *launch, Sizes local, u32 waits, const Handle *wait,
                  Handle *given) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_process);
  Pending *it = calloc(1, sizeof *it);
  if (!it) return -6; /* out of host memory */
  const Arg *args = launch->known->kernel.args;
  *it = (Pending){.table = next, .queue = launch->queue, .rank = local ? launch->rank : 0};
  it->key = mix_word(launch->known->kernel.program, launch->shape);
  if (local) memcpy(it->local, local, launch->rank * sizeof *local);
  if (is_first(launch, it->key)) describe(next, launch, it);

  int blocked = open_user_events > 0;
  for (u32 at = 0; at < it->count && !it->failed; at++)
    if (it->copies[at].size)
      read_memory(next, it, args[at].object, &it->copies[at].before, blocked, waits, wait);
  Handle event;
  it->host[0] = now();
  int error = CL(clEnqueueNDRangeKernel)(launch->queue, launch->kernel, launch->rank, launch->offset,
                                         launch->global, local, AFTER_LAST);
  it->host[1] = now();
  if (!then(next, it, error, &event)) CL(clRetainEvent)(it->kernel_event = event);
  for (u32 at = 0; at < it->count && !it->failed; at++)
    if (it->copies[at].size)
      read_memory(next, it, args[at].object, &it->copies[at].after, blocked, 0, NULL);

  /* Where we cannot wait, what the program queues after this launch must follow our reads. */
  if (!error && given) CL(clRetainEvent)(*given = blocked ? it->last : it->kernel_event);
  if (!error && it->copies && !blocked) linger(next, it, waits, wait);
  drain(1);
  if (!settle(it)) add_pending(it, it);
  return error;
}
