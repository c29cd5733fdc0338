/* The three ways in. A process may take several at once, and the outermost then does the work. */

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
#define LAYERED(at, result, name, parameters, arguments, object)                                   \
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

/* 2. As a driver, for loaders without layers. It has no platform, so the program sees the usual
   ones in the usual order. When it is asked for them, it enters itself in the others' tables. */

static struct { void **table, *original[TABLE_SIZE]; } drivers[32];

static Table original_of(Handle object) {
  int at = 0;
  while (drivers[at].table != *(void ***)object && drivers[at + 1].table) at++;
  return drivers[at].original;
}

#define PATCHED(at, result, name, parameters, arguments, object)                                   \
  static ENTRY(patched_##name, original_of(object), at, result, name, parameters, arguments)
#define PATCHED_AT(at, result, name, ...) [at] = patched_##name,
HOOKED(PATCHED)

static void patch_platform(Handle platform) {
  static void *const OURS[TABLE_SIZE] = {HOOKED(PATCHED_AT)};
  void **next = *(void ***)platform;
  char version[1024] = "";
  int free = 0;
  while (drivers[free].table && drivers[free].table != next) free++;
  if (drivers[free].table || free == 31) return;
  ASK(clGetPlatformInfo, platform, PLATFORM_VERSION, version);
  int count = strcmp(version, "OpenCL 3") > 0     ? TABLE_SIZE /* an older table may be shorter */
              : strcmp(version, "OpenCL 2.1") > 0 ? 144
              : strcmp(version, "OpenCL 2") > 0   ? 137
              : strcmp(version, "OpenCL 1.2") > 0 ? 123
                                                  : 89;
  uintptr_t page = (uintptr_t)next & -(uintptr_t)sysconf(_SC_PAGESIZE);
  if (mprotect((void *)page, (uintptr_t)(next + count) - page, PROT_READ | PROT_WRITE)) return;
  memcpy(drivers[free].original, next, count * sizeof *next);
  drivers[free].table = next;
  for (int at = 0; at < count; at++) next[at] = OURS[at] && next[at] ? OURS[at] : next[at];
}

static int list_platforms(u32 room, Handle *platforms, u32 *count);

static void patch_driver(const char *name) {
  void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
  void *(*find)(const char *) = library ? dlsym(library, "clGetExtensionFunctionAddress") : NULL;
  typeof(list_platforms) *list = find ? find("clIcdGetPlatformIDsKHR") : NULL;
  Handle platforms[16];
  u32 count = 0;
  if (!list || dlsym(library, "clInitLayer") || list(16, platforms, &count)) return;
  for (u32 at = 0; at < count && at < 16; at++) patch_platform(platforms[at]);
}

static void patch_drivers(void) {
  const char *listed = getenv("OCL_ICD_FILENAMES"), *vendors = getenv("OCL_ICD_VENDORS");
  char *names = strdup(listed ? listed : ""), *rest = names, text[PATH_MAX];
  for (char *name; (name = strsep(&rest, ":"));)
    if (*name) patch_driver(name);
  free(names);
  glob_t found;
  snprintf(text, sizeof text, "%s/*.icd", vendors && *vendors ? vendors : "/etc/OpenCL/vendors");
  if (glob(text, 0, NULL, &found)) return;
  for (size_t at = 0; at < found.gl_pathc; at++) {
    FILE *file = fopen(found.gl_pathv[at], "re");
    if (file && fgets(text, sizeof text, file)) text[strcspn(text, "\r\n")] = 0, patch_driver(text);
    if (file) fclose(file);
  }
  globfree(&found);
}

static int list_platforms(u32 room, Handle *platforms, u32 *count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)room, (void)platforms;
  start(), pthread_once(&once, patch_drivers);
  if (count) *count = 0;
  return NO_PLATFORM;
}

#ifndef PRELOAD
static int no_info(void) { return INVALID_VALUE; }

EXPORT void *clGetExtensionFunctionAddress(const char *name) {
  if (!strcmp(name, "clGetPlatformInfo")) return no_info;
  return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : list_platforms;
}
#else

/* 3. LD_PRELOAD, for a program that is linked straight to a driver, as to Mali's. */

static void *linked[TABLE_SIZE];

/* RTLD_NEXT does not see a library that came with a plug-in, such as a module of Python. */
static Table linked_to(void *caller) {
  static _Atomic int found;
  if (found) return linked;
  Dl_info from;
  void *scope = dlsym(RTLD_NEXT, "clFinish") || !dladdr(caller, &from)
                    ? RTLD_NEXT
                    : dlopen(from.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(at, result, name, ...) linked[at] = dlsym(scope, #name);
  HOOKED(FIND) ONLY_CALLED(FIND)
  start(), found = 1;
  return linked;
}

#define PRELOADED(at, result, name, parameters, arguments, object)                                 \
  EXPORT ENTRY(name, linked_to(__builtin_return_address(0)), at, result, name, parameters, arguments)
HOOKED(PRELOADED)
#endif
