/* What the layer knows of the program's objects, and the log that it writes. */

typedef enum { UNSET, VALUE, LOCAL, SVM, MEMORY, SAMPLER, QUEUE, PROGRAM, KERNEL, DEVICE } Kind;
enum { SEEN = DEVICE + 1, ROW, WANTED }; /* these are found by a hash, not by a handle */

typedef struct {
  Kind kind;
  size_t size;
  u64 hash; /* of a value, or of the form of an object */
  char *value;
  struct Object *object;
} Arg;

typedef struct Object {
  struct Object *next;
  u64 key;
  int kind;
  _Atomic int alive;
  u64 hash;
  union {
    struct { Handle root; size_t offset, size, region[3]; u32 type; Format format; } memory;
    struct { u32 normalized, addressing, filter; } sampler;
    struct { int profiled_by_us; u64 *list; size_t list_size; } queue; /* the list as it was given */
    struct { int from_source; u64 id; } program;
    struct { u64 program; u32 count; Arg *args; char *name; int has_source, svm; } kernel;
    struct { u64 *first; _Atomic u64 varied; _Atomic int claimed, sizes; } seen;
    struct { u64 pinned; size_t local[3]; _Atomic int told; } row;
  };
} Object;

static const char *folder; /* where to record, if anywhere */
static u64 max_bytes;      /* of one launch's data; 0 records only times */
static u64 max_sizes;
static int refuses_binaries, verbose;
static _Thread_local int forwarding; /* the place of the function that this thread is in */

#define SEED 0xcbf29ce484222325u
#define MIX(hash, value) mix(hash, &(value), sizeof(value))

static u64 mix(u64 hash, const void *data, size_t size) {
  for (const unsigned char *at = data; size--; at++) hash = (hash ^ *at) * 0x100000001b3u;
  return hash;
}

static u64 mix_text(u64 hash, const char *text) { return mix(hash, text, strlen(text) + 1); }
static u64 mix_word(u64 hash, u64 word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
  return hash ^ hash >> 29;
}

/* Objects are never freed, so that a launch needs no lock. A reused address reuses its object. */
static Object *_Atomic buckets[1 << 16];

static Object *lookup(int kind, u64 key, int create) {
  Object *_Atomic *bucket = &buckets[mix_word(SEED, key) >> 48], *made = NULL;
  for (Object *head = *bucket;;) {
    for (Object *at = head; at; at = at->next)
      if (at->key == key && at->kind == kind) return free(made), at;
    if (!create || !(made = made ? made : calloc(1, sizeof *made))) return NULL;
    made->key = key, made->kind = kind, made->next = head;
    if (atomic_compare_exchange_strong(bucket, &head, made)) return made;
  }
}

static Object *known(int kind, Handle handle) {
  Object *found = lookup(kind, (uintptr_t)handle, 0);
  return found && found->alive ? found : NULL;
}

static Object *born(int kind, Handle handle) {
  Object *made = handle ? lookup(kind, (uintptr_t)handle, 1) : NULL;
  if (made) made->alive = 1;
  return made;
}

static u64 now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (u64)1000000000 + time.tv_nsec;
}

/* Passing the limit of a file's size would kill the program. */
static int may_write(u64 end) {
  struct rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) || end <= limit.rlim_cur;
}

/* Files are opened for each write, as a program may close or reuse any descriptor. A negative
   offset appends. */
__attribute__((format(printf, 4, 5)))
static int save(const void *data, size_t size, off_t offset, const char *name, ...) {
  char path[PATH_MAX + 64];
  int saved = errno, start = snprintf(path, PATH_MAX, "%s/", folder);
  va_list rest;
  va_start(rest, name);
  vsnprintf(path + start, 64, name, rest);
  va_end(rest);
  int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (offset < 0 ? O_APPEND : 0), 0666);
  int room = file >= 0 && may_write(lseek(file, offset < 0 ? 0 : offset,
                                          offset < 0 ? SEEK_END : SEEK_SET) + size);
  for (ssize_t done; room && size; size -= done, data = (const char *)data + done)
    if ((done = write(file, data, size)) < 0) room = errno == EINTR, done = 0;
  if (file >= 0 && close(file)) room = 0;
  errno = saved;
  return room;
}

/* A line of the log is JSON, with each text in hexadecimal. */
typedef struct { FILE *file; char *text; size_t size; } Line;
#define PUT(line, ...) ((line)->file ? fprintf((line)->file, __VA_ARGS__) : 0)
#define ID "\"%016" PRIx64 "\""

static void begin(Line *line, const char *what) {
  line->file = open_memstream(&line->text, &line->size);
  PUT(line, "\n{\"is\":\"%s\"", what); /* the line before may have been cut short */
}

static void put_bytes(Line *line, const char *name, const void *data, size_t size) {
  PUT(line, ",\"%s\":\"", name);
  for (const unsigned char *at = data; size--; at++) PUT(line, "%02x", *at);
  PUT(line, "\"");
}

static void put_text(Line *line, const char *name, const char *text) {
  put_bytes(line, name, text, strlen(text));
}

static void put_sizes(Line *line, const char *name, Sizes sizes, u32 count) {
  PUT(line, ",\"%s\":[", name);
  for (u32 at = 0; sizes && at < count; at++) PUT(line, "%s%zu", at ? "," : "", sizes[at]);
  PUT(line, "]");
}

static void end(Line *line) {
  if (!line->file) return;
  PUT(line, "}");
  fclose(line->file);
  if (folder) save(line->text, line->size, -1, "%d.log", getpid());
  free(line->text);
}

#define LOG(what, ...)                                                                             \
  do {                                                                                             \
    Line line_;                                                                                    \
    if (folder) begin(&line_, what), PUT(&line_, __VA_ARGS__), end(&line_);                        \
  } while (0)

static char *text_of(clGetDeviceInfo_type query, Handle of, u32 what) {
  size_t size = 0;
  if (query(of, what, 0, NULL, &size)) size = 0;
  char *text = calloc(1, size + 1);
  if (text && size) query(of, what, size, text, NULL);
  return text;
}

static Object *device_of(Table next, Handle queue) {
  static const struct { const char *name; u32 what; } FIELDS[] = {
      {"device_name", DEVICE_NAME},           {"board_name", DEVICE_BOARD_AMD},
      {"device_vendor", DEVICE_VENDOR},       {"device_version", DEVICE_VERSION},
      {"opencl_c_version", DEVICE_C_VERSION}, {"driver_version", DRIVER_VERSION},
      {"platform_name", PLATFORM_NAME},       {"platform_version", PLATFORM_VERSION}};
  Handle handle, platform;
  if (ASK(clGetCommandQueueInfo, queue, QUEUE_DEVICE, handle)) return NULL;
  Object *device = known(DEVICE, handle);
  if (device || ASK(clGetDeviceInfo, handle, DEVICE_PLATFORM, platform)) return device;
  u32 units = 0;
  size_t group = 0;
  ASK(clGetDeviceInfo, handle, DEVICE_UNITS, units);
  ASK(clGetDeviceInfo, handle, DEVICE_MAX_GROUP, group);
  u64 hash = MIX(SEED, units);
  Line line;
  begin(&line, "device");
  for (size_t at = 0; at < sizeof FIELDS / sizeof *FIELDS; at++) {
    u32 what = FIELDS[at].what;
    char *text = what <= PLATFORM_NAME ? text_of(CL(clGetPlatformInfo), platform, what)
                                       : text_of(CL(clGetDeviceInfo), handle, what);
    if (text) hash = mix_text(hash, text), put_text(&line, FIELDS[at].name, text);
    free(text);
  }
  PUT(&line, ",\"compute_units\":%u,\"max_work_group_size\":%zu,\"id\":" ID, units, group, hash);
  end(&line);
  if ((device = lookup(DEVICE, (uintptr_t)handle, 1))) device->hash = hash, device->alive = 1;
  return device;
}

static void on_memory_freed(Handle handle, void *object) {
  (void)handle;
  ((Object *)object)->alive = 0;
}

static Handle new_memory(Table next, Handle handle) {
  Object *made = born(MEMORY, handle);
  if (!made) return handle;
  typeof(made->memory) it = {.region = {0, 1, 1}};
  ASK(clGetMemObjectInfo, handle, MEM_TYPE, it.type);
  if (it.type == BUFFER_TYPE) {
    ASK(clGetMemObjectInfo, handle, MEM_SIZE, it.size);
    ASK(clGetMemObjectInfo, handle, MEM_OFFSET, it.offset);
  } else {
    ASK(clGetImageInfo, handle, IMAGE_FORMAT, it.format);
    ASK(clGetImageInfo, handle, IMAGE_PIXEL, it.size);
    for (u32 what = IMAGE_WIDTH, axis = 0; what <= IMAGE_LAYERS && axis < 3; what++) {
      size_t extent = 0;
      ASK(clGetImageInfo, handle, what, extent);
      int unused = what == IMAGE_HEIGHT ? it.type >= FIRST_1D_IMAGE
                                        : what == IMAGE_DEPTH && it.type != IMAGE_3D;
      if (extent && !unused) it.size *= it.region[axis++] = extent;
    }
  }
  u64 flags = 0;
  ASK(clGetMemObjectInfo, handle, MEM_FLAGS, flags);
  ASK(clGetMemObjectInfo, handle, MEM_PARENT, it.root);
  Object *parent = it.root ? known(MEMORY, it.root) : NULL;
  if (parent) it.root = parent->memory.root, it.offset += parent->memory.offset;
  else if (!it.root && flags & USES_HOST_MEMORY && !ASK(clGetMemObjectInfo, handle, MEM_HOST_POINTER, it.offset))
    it.root = (Handle)1; /* all of these are parts of the host's memory, at their addresses */
  it.root = it.root ? it.root : handle;
  made->memory = it;
  made->hash = MIX(MIX(mix_word(MIX(SEED, it.type), it.size), it.region), it.format);
  if (max_bytes) CL(clSetMemObjectDestructorCallback)(handle, on_memory_freed, made);
  Object *old = known(SAMPLER, handle);
  if (old) old->alive = 0;
  return handle;
}

static Handle new_sampler(Table next, Handle handle) {
  Object *made = born(SAMPLER, handle), *old = known(MEMORY, handle);
  if (!made) return handle;
  if (old) old->alive = 0;
  ASK(clGetSamplerInfo, handle, SAMPLER_NORMALIZED, made->sampler.normalized);
  ASK(clGetSamplerInfo, handle, SAMPLER_ADDRESSING, made->sampler.addressing);
  ASK(clGetSamplerInfo, handle, SAMPLER_FILTER, made->sampler.filter);
  made->hash = MIX(SEED, made->sampler);
  return handle;
}
