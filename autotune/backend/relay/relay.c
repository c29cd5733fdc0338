/* Makes the C calls that arrive on standard input, in batches, and sends back what they gave.
 * It knows nothing of OpenCL: session.py chooses each call, and describes the same format.
 *
 * The calls run in a child. The parent kills it as soon as the stream closes or this file is removed,
 * so a hang in a driver cannot outlast the command that caused it.
 *
 * It needs no header. With -DSTUB it is a library that only names what the system's C library has.
 */
typedef __UINTPTR_TYPE__ word;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#ifdef STUB
#define IMPORT(type, name, parameters) void name(void) {}
#else
#define IMPORT(type, name, parameters) type name parameters;
#endif
struct pollfd { int fd; short events, happened; };
IMPORT(void, __libc_init, (word *, void *, int (*)(int, char **), void *))
IMPORT(void, __libc_start_main, (int (*)(int, char **), int, char **, void *, void *, void *, void *))
IMPORT(void, _exit, (int))
IMPORT(int, access, (const char *, int))
IMPORT(u32, alarm, (u32))
IMPORT(int, close, (int))
IMPORT(void *, dlerror, (void))
IMPORT(void *, dlopen, (const char *, int))
IMPORT(void *, dlsym, (void *, const char *))
IMPORT(int, dup2, (int, int))
IMPORT(int, fcntl, (int, int, ...))
IMPORT(int, fork, (void))
IMPORT(int, kill, (int, int))
IMPORT(void *, memset, (void *, int, word))
IMPORT(void *, mmap, (void *, word, int, int, int, long))
IMPORT(int, open, (const char *, int, ...))
IMPORT(int, pipe, (int *))
IMPORT(int, poll, (struct pollfd *, word, int))
IMPORT(int, prctl, (int, ...))
IMPORT(long, read, (int, void *, word))
IMPORT(void *, realloc, (void *, word))
IMPORT(int, setpgid, (int, int))
IMPORT(void *, signal, (int, word))
IMPORT(int, waitpid, (int, int *, int))
IMPORT(long, write, (int, const void *, word))

#ifndef STUB
enum { SIGHUP = 1, SIGKILL = 9, SIGALRM = 14, SIG_DFL = 0, SIG_IGN = 1, POLLRDHUP = 0x2000, WNOHANG = 1 };
enum { F_SETFD = 2, F_DUPFD_CLOEXEC = 1030, PR_SET_PDEATHSIG = 1, READ_WRITE = 3, SHARED_ANONYMOUS = 0x21 };
enum { MAX_ARGUMENTS = 12, ANSWERED = 0x52454C41, ENDED = 0x52454C45 };
enum { VALUE, SENT, ANSWER, WORD_AT }; /* an argument; the middle two are offsets that become pointers */

struct batch { u32 size, answer_size, idle_seconds, unused; };
struct call { u64 function; u32 size, answer_size, kinds, count, checked, unused; u64 arguments[]; };
struct reply { u32 kind, calls, status, unused; };
typedef word function(word, word, word, word, word, word, word, word, word, word, word, word);

static int requests, replies;

static void receive(void *into, word size) {
    for (long got; size; size -= got, into = (char *)into + got)
        if ((got = read(requests, into, size)) <= 0) _exit(0);
}

static void transmit(const void *from, word size) {
    for (long put; size; size -= put, from = (const char *)from + put)
        if ((put = write(replies, from, size)) <= 0) _exit(0);
}

/* The answer is what the function returned, then the bytes that it was given to fill. */
static int make(struct call *call, u64 *answer) {
    word a[MAX_ARGUMENTS];
    memset(a, 0, sizeof a);
    for (u32 i = 0; i < call->count; i++) {
        u32 kind = call->kinds >> 2 * i & 3;
        a[i] = (word)call->arguments[i];
        if (kind == SENT) a[i] += (word)(call->arguments + call->count);
        if (kind == ANSWER) a[i] += (word)(answer + 1);
        if (kind == WORD_AT) a[i] = *(word *)a[i];
    }
    *answer = ((function *)(word)call->function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8],
                                                 a[9], a[10], a[11]);
    return !(call->checked && (u32)*answer);
}

/* A batch is read whole before its first call, so the link's delays are never between two calls. */
static void serve(volatile u32 *done) {
    static const char greeting[] = "\nautotune relay ready\n";
    u64 hello[] = {(word)dlopen, (word)dlsym, (word)dlerror};
    char *memory = 0;
    word room = 0;
    transmit(greeting, sizeof greeting - 1);
    transmit(hello, sizeof hello);
    for (struct batch batch;;) {
        receive(&batch, sizeof batch);
        word reply_size = sizeof(struct reply) + batch.answer_size;
        if (batch.size + reply_size > room && !(memory = realloc(memory, room = batch.size + reply_size)))
            _exit(12);
        char *next = memory, *end = memory + batch.size, *answer = end + sizeof(struct reply);
        receive(memory, batch.size);
        memset(end, 0, reply_size);
        for (*done = 0; next < end && make((struct call *)next, (u64 *)answer); ++*done) {
            answer += ((struct call *)next)->answer_size;
            next += ((struct call *)next)->size;
        }
        ((struct reply *)end)->kind = ANSWERED, ((struct reply *)end)->calls = *done;
        alarm(batch.idle_seconds);
        transmit(end, reply_size);
        *done = 0;
    }
}

static int supervise(int count, char **words) {
    volatile u32 *done = mmap(0, sizeof *done, READ_WRITE, SHARED_ANONYMOUS, -1, 0);
    int alive[2], child, status = 0, ended = 0;
    /* What a driver or a kernel prints must not enter the stream. */
    requests = fcntl(0, F_DUPFD_CLOEXEC, 3), replies = fcntl(1, F_DUPFD_CLOEXEC, 3);
    dup2(open("/dev/null", 0), 0), dup2(2, 1);
    signal(SIGHUP, SIG_IGN), signal(SIGALRM, SIG_DFL);
    if (count < 1 || (word)done == (word)-1 || pipe(alive) || (child = fork()) < 0) _exit(1);
    if (!child) {
        setpgid(0, 0); /* so that a linker which the driver starts is killed with it */
        prctl(PR_SET_PDEATHSIG, (word)SIGKILL);
        fcntl(alive[1], F_SETFD, 1);
        alarm(60);
        serve(done);
    }
    close(alive[1]);
    struct pollfd watched[] = {{requests, POLLRDHUP, 0}, {alive[0], 0, 0}};
    while (poll(watched, 2, 1000) <= 0 && !access(words[0], 0) && !(ended = waitpid(child, &status, WNOHANG))) {}
    kill(-child, SIGKILL);
    if (!ended) kill(child, SIGKILL), waitpid(child, &status, 0);
    struct reply last = {ENDED, *done, (u32)status, 0};
    if (!access(words[0], 0)) transmit(&last, sizeof last);
    _exit(0);
    return 0;
}

__attribute__((used, visibility("hidden"))) void begin(word *stack) {
#ifdef __ANDROID__
    static word none[] = {(word)-1, 0}, *constructors[8] = {none, none, none};
    __libc_init(stack, 0, supervise, constructors);
#else
    __libc_start_main(supervise, (int)*stack, (char **)(stack + 1), 0, 0, 0, stack);
#endif
}

__asm__(".text\n.globl _start\n.type _start, %function\n_start:\n"
#if defined __aarch64__
        "mov x29, #0\nmov x30, #0\nmov x0, sp\nb begin\n"
#elif defined __arm__
        "mov fp, #0\nmov lr, #0\nmov r0, sp\nb begin\n"
#else
        "xor %ebp, %ebp\nmov %rsp, %rdi\nand $-16, %rsp\ncall begin\n"
#endif
);
#endif
