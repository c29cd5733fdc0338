/* The two ways in. A process may take both at once, and the outer one then does the work. */

#define EXPORT __attribute__((visibility("default")))

static void start(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_settings);
}

#define ENTRY(entry, table, at, result, name, parameters, arguments)                               \
  result entry parameters {                                                                        \
    Table next = table;                                                                            \
    int outer = forwarding;                                                                        \
    if (outer == at) return CL(name) arguments;                                                    \
    forwarding = at;                                                                               \
    result answer = on_##name(next, ALL arguments);                                                \
    forwarding = outer;                                                                            \
    return answer;                                                                                 \
  }

/* 1. OPENCL_LAYERS. Of two loaders in a process either serves, as both ask the object's driver. */

static void *below[TABLE_SIZE];
#define LAYERED(at, result, name, parameters, arguments)                                           \
  static ENTRY(layered_##name, below, at, result, name, parameters, arguments)
#define LAYERED_AT(at, result, name, ...) [at] = layered_##name,
HOOKED(LAYERED)

EXPORT int clGetLayerInfo(u32 what, size_t size, void *value, size_t *got) {
  if (what != LAYER_VERSION || (value && size < sizeof(u32))) return INVALID_VALUE;
  if (value) *(u32 *)value = 100;
  if (got) *got = sizeof(u32);
  return 0;
}

EXPORT int clInitLayer(u32 count, Table target, u32 *given, Table *table) {
  static void *const OURS[TABLE_SIZE] = {HOOKED(LAYERED_AT)};
  *given = count < TABLE_SIZE ? count : TABLE_SIZE, *table = OURS;
  for (u32 at = 0; at < *given; at++) below[at] = below[at] ? below[at] : target[at];
  start();
  return 0;
}

/* The loader in pyopencl's wheel silently skips a layer without these two. */
EXPORT int clInitLayerWithProperties(u32 count, Table target, u32 *given, Table *table, void *more) {
  return (void)more, clInitLayer(count, target, given, table);
}
EXPORT int clDeinitLayer(void) { return 0; }

/* 2. In place of libOpenCL, where that has no layers: it is CUDA's, an old one, or a driver itself.
   This build takes its name and depends on it, so what we do not export is found there. */
#ifdef REAL_LIBRARY

static void *real[TABLE_SIZE];

static void find_real(void) {
  void *library = dlopen(REAL_LIBRARY, RTLD_LAZY);
#define FIND(at, result, name, ...) real[at] = dlsym(library, #name);
  HOOKED(FIND) ONLY_CALLED(FIND)
  start();
}

static Table real_table(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_real);
  return real;
}

#define STANDING_IN(at, result, name, parameters, arguments)                                       \
  EXPORT ENTRY(name, real_table(), at, result, name, parameters, arguments)
HOOKED(STANDING_IN)
#endif
