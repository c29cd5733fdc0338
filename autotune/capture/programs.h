/* A build is known by a hash of its source, options and headers, or else of its binary. */

enum { MAX_HEADERS = 1024, MAX_TEXT = 16 << 20, MAX_DEVICES = 64 };

typedef struct {
  u64 hash, read[MAX_HEADERS];
  int count, unseen; /* whether the build may read a file that is not hashed */
  const char *options;
  Line line;
} Scan;

static void scan_text(Scan *scan, const char *text, size_t size, const char *beside, int beside_size);

static void scan_file(Scan *scan, const char *in, int in_size, const char *name, int name_size) {
  char path[PATH_MAX], *text;
  struct stat about;
  if (*name == '/') in_size = 0;
  snprintf(path, sizeof path, "%.*s%s%.*s", in_size, in, in_size ? "/" : "", name_size, name);
  if (stat(path, &about) || !S_ISREG(about.st_mode)) return;
  u64 inode = mix_word(mix_word(SEED, about.st_dev), about.st_ino);
  for (int at = 0; at < scan->count; at++)
    if (scan->read[at] == inode) return;
  FILE *file = scan->count < MAX_HEADERS && about.st_size <= MAX_TEXT ? fopen(path, "re") : NULL;
  if (file && (text = calloc(1, about.st_size + 1))) {
    scan->read[scan->count++] = inode;
    size_t size = fread(text, 1, about.st_size, file);
    u64 hash = mix(SEED, text, size);
    scan->hash = mix_word(scan->hash, hash);
    if (max_bytes && save(text, size, 0, "%016" PRIx64 ".text", hash)) {
      PUT(&scan->line, ",{\"text\":" ID, hash);
      put_text(&scan->line, "path", path);
      PUT(&scan->line, "}");
    } else if (max_bytes) scan->unseen = 1;
    scan_text(scan, text, size, path, strrchr(path, '/') ? strrchr(path, '/') - path : 0);
    free(text);
  } else scan->unseen = 1;
  if (file) fclose(file);
}

/* A copy with spliced lines joined, and one spelling of '#'. A compiler takes a NUL for a space. */
static char *respelled(const char *text, size_t size) {
  char *copy = calloc(1, size + 1), *to = copy;
  for (const char *end = text + size; copy && text < end;) {
    char next = *text++;
    if (next == '?' && *text == '?' && (text[1] == '=' || text[1] == '/'))
      next = text[1] == '=' ? '#' : '\\', text += 2;
    const char *after = next == '\\' ? text + strspn(text, " \t\f\v") : "";
    if (*after == '\n' || *after == '\r') text = after + 1 + (after[1] == ('\n' ^ '\r' ^ *after));
    else if (next == ':' && to > copy && to[-1] == '%') to[-1] = '#';
    else *to++ = next ? next : ' ';
  }
  return copy;
}

static const char *past_blanks(const char *at) {
  for (const char *end;; at = end + 2) {
    at += strspn(at, " \t\f\v");
    if (strncmp(at, "/*", 2) || !(end = strstr(at + 2, "*/"))) return at;
  }
}

/* What follows the first of these words that the text starts with, or NULL. */
static const char *past_any(const char *at, const char *const *words) {
  for (; *words; words++)
    if (!strncmp(at, *words, strlen(*words))) return past_blanks(at + strlen(*words));
  return NULL;
}

/* Only blanks, a comment or a byte order mark may come before a directive. */
static int may_start_line(const char *text, const char *at) {
  while (at > text && strchr(" \t\f\v", at[-1])) at--;
  return at == text || strchr("\n\r\xbf", at[-1]) || (at > text + 1 && !strncmp(at - 2, "*/", 2));
}

/* Every file that a directive might mean, while it exists: programs often delete theirs. */
static void scan_text(Scan *scan, const char *given, size_t size, const char *beside, int beside_size) {
  static const char *const DIRECTIVES[] = {"include_next", "include", "import", "embed", NULL};
  static const char *const TESTS[] = {"__has_include_next", "__has_include", "__has_embed", NULL};
  char *text = respelled(given, size);
  scan->unseen |= !text;
  for (const char *at = text; at && (at = strpbrk(at, "#_")); at++) {
    const char *name = *at == '#' ? past_any(past_blanks(at + 1), DIRECTIVES) : past_any(at, TESTS);
    if (name && *at == '_') name = *name == '(' ? past_blanks(name + 1) : NULL;
    if (!name) continue;
    if (*name != '"' && *name != '<') { /* macros are not expanded here */
      scan->unseen |= *at == '_' || may_start_line(text, at);
      continue;
    }
    int length = strcspn(name + 1, *name == '"' ? "\"\n" : ">\n");
    scan_file(scan, beside, beside_size, ++name, length);
    for (const char *in = scan->options; (in = strstr(in, "-I"));) {
      in += 2 + strspn(in + 2, " ");
      int quoted = *in == '"';
      scan_file(scan, in + quoted, strcspn(in + quoted, quoted ? "\"" : " \t\n"), name, length);
    }
    scan_file(scan, "", 0, name, length);
  }
  free(text);
}

/* Such as -include, -imacros and -isystem, and those that pass on other options. */
static int may_name_headers(const char *options) {
  static const char *const FLAGS[] = {"-i", "--i", "--sysroot", "@", "-Wp,", "-Xclang", "-Xpre", NULL};
  for (const char *at = options; *(at += strspn(at, " \t\n\"")); at += strcspn(at, " \t\n"))
    if (past_any(at, FLAGS)) return 1;
  return 0;
}

/* Without the folders, which are often temporary. What they hold is hashed instead. */
static u64 mix_options(u64 hash, const char *rest) {
  for (const char *flag; (flag = strstr(rest, "-I"));) {
    const char *name = flag + 2 + strspn(flag + 2, " ");
    int starts = flag == rest || flag[-1] == ' ';
    hash = mix(hash, rest, flag + 2 - rest);
    rest = starts && *name != '"' ? name + strcspn(name, " \t\n") : flag + 2;
  }
  return mix_text(hash, rest);
}

static const char *_Atomic hidden_options; /* a variable that a driver may have added to a build */

/* Such options may change any kernel, and nothing has read the source with them. Gives
   the hash with them mixed in. */
static u64 look_for_hidden_options(u64 hash) {
  static const char *const NAMES[] = {
      "POCL_EXTRA_BUILD_FLAGS",     "OCLGRIND_BUILD_OPTIONS",
      "AMD_OCL_BUILD_OPTIONS",      "AMD_OCL_BUILD_OPTIONS_APPEND",
      "AMD_OCL_LINK_OPTIONS",       "AMD_OCL_LINK_OPTIONS_APPEND",
      "CLOVER_EXTRA_BUILD_OPTIONS", "CLOVER_EXTRA_COMPILE_OPTIONS",
      "CLOVER_EXTRA_LINK_OPTIONS",  "CLVK_CLSPV_OPTIONS",
      "IGC_ExtraOCLOptions",        "IGC_ExtraOCLInternalOptions",
      "InjectApiBuildOptions",      "InjectInternalBuildOptions",
      "CLI_AppendBuildOptions",     "CCC_OVERRIDE_OPTIONS"};
  for (size_t at = 0; at < sizeof NAMES / sizeof *NAMES; at++) {
    const char *value = getenv(NAMES[at]);
    if (!value || !*value) continue;
    hash = mix_text(mix_text(hash, NAMES[at]), value);
    if (!atomic_exchange(&hidden_options, NAMES[at]) && verbose)
      fprintf(stderr, "autotune: no launch is changed, as %s adds build options\n", NAMES[at]);
  }
  return hash;
}

static void identify(Table next, Handle handle, const char *options) {
  u64 hidden = look_for_hidden_options(SEED); /* the program itself may have set one */
  Object *program = known(PROGRAM, handle);
  if (!program || !program->program.from_source) return;
  int saved = errno;
  char *text = text_of(CL(clGetProgramInfo), handle, PROGRAM_SOURCE), here[PATH_MAX];
  Scan *scan = calloc(1, sizeof *scan);
  program->program.id = 0;
  if (text && *text && scan) {
    u64 source = mix(SEED, text, strlen(text));
    scan->hash = mix_options(source, scan->options = options ? options : "");
    begin(&scan->line, "build");
    PUT(&scan->line, ",\"headers\":[null");
    scan->unseen = may_name_headers(scan->options);
    scan_text(scan, text, strlen(text), "", 0);
    if (scan->unseen) scan->hash = mix_text(scan->hash, scan->options);
    if (hidden_options) scan->hash = mix_word(scan->hash, hidden);
    PUT(&scan->line, "],\"id\":" ID, program->program.id = scan->hash);
    PUT(&scan->line, ",\"unseen\":%d", scan->unseen);
    if (max_bytes && !hidden_options && save(text, strlen(text), 0, "%016" PRIx64 ".text", source))
      PUT(&scan->line, ",\"text\":" ID, source);
    put_text(&scan->line, "options", scan->options);
    put_text(&scan->line, "cwd", getcwd(here, sizeof here) ? here : "/");
    end(&scan->line);
  }
  free(text), free(scan);
  errno = saved;
}

static Handle new_program(Handle handle, int from_source, u64 id) {
  Object *made = born(PROGRAM, handle);
  if (made) made->program = (typeof(made->program)){from_source, id};
  return handle;
}

static u64 hash_of_binaries(char *const *binaries, Sizes sizes, size_t count) {
  u64 sum = 0;
  for (size_t at = 0; at < count; at++)
    if (binaries[at] && sizes[at]) sum += mix(SEED, binaries[at], sizes[at]);
  return sum;
}

/* The program has asked for its binaries, most likely to load them in a later run. */
static void note_binaries(Table next, Handle handle, char *const *binaries) {
  size_t sizes[MAX_DEVICES], got = 0;
  Object *program = known(PROGRAM, handle);
  if (!program || hidden_options || /* the source alone would not say what this binary does */
      CL(clGetProgramInfo)(handle, PROGRAM_BINARY_SIZES, sizeof sizes, sizes, &got))
    return;
  size_t count = got / sizeof *sizes;
  for (size_t at = 0; at < count + (count > 1); at++) {
    u64 hash = at < count ? hash_of_binaries(binaries + at, sizes + at, 1)
                          : hash_of_binaries(binaries, sizes, count);
    LOG("binary", ",\"id\":" ID ",\"of\":" ID, hash, program->program.id);
  }
}

static void save_binary(Table next, Handle kernel, u64 id, const Object *device) {
  Handle program, devices[MAX_DEVICES];
  size_t sizes[MAX_DEVICES], got = 0;
  char *binaries[MAX_DEVICES] = {0};
  if (ASK(clGetKernelInfo, kernel, KERNEL_PROGRAM, program) ||
      ASK(clGetProgramInfo, program, PROGRAM_DEVICES, devices) ||
      CL(clGetProgramInfo)(program, PROGRAM_BINARY_SIZES, sizeof sizes, sizes, &got))
    return;
  size_t count = got / sizeof *sizes;
  for (size_t at = 0; at < count; at++) binaries[at] = malloc(sizes[at] + 1);
  int failed = CL(clGetProgramInfo)(program, PROGRAM_BINARIES, got, binaries, NULL);
  for (size_t at = 0; at < count; free(binaries[at++]))
    if (!failed && binaries[at] && (count == 1 || (uintptr_t)devices[at] == device->key)) {
      u64 hash = mix(SEED, binaries[at], sizes[at]);
      if (save(binaries[at], sizes[at], 0, "%016" PRIx64 ".text", hash))
        LOG("code", ",\"id\":" ID ",\"device\":" ID ",\"text\":" ID, id, device->hash, hash);
    }
}
