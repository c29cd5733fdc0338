
/* On a device or driver that was not tuned, a program can try what the others got. Each macro takes a
 * kernel's name, without autotune_.
 *
 *   AUTOTUNE_CANDIDATE(KERNEL, device, SIZES..., number, [step,] &launch)
 *       Number 0 is what autotune_KERNEL gives. If that is the default or nothing, 1, 2... are the
 *       configs of other drivers and devices, which may be wrong here. -1 past the last.
 *   AUTOTUNE_PICK(run, app, outputs, count)
 *       The number of the fastest candidate that gives the outputs of number 0; 0 unless it is
 *       clearly faster; -1 if nothing can be checked.
 *   AUTOTUNE_KEY(KERNEL, device, SIZES...)
 *       An unsigned long long to store that number under. Store 0 first: a candidate may crash.
 *
 * This part has its own guard, so that a program can also include a header that lacks it.
 */
#ifndef AUTOTUNE_CANDIDATES_1
#define AUTOTUNE_CANDIDATES_1

#include <stdlib.h>

#define AUTOTUNE_CANDIDATE(kernel, ...) autotuner_candidate_of_##kernel(__VA_ARGS__)
#define AUTOTUNE_KEY(kernel, ...) autotuner_key_of_##kernel(__VA_ARGS__)
#define AUTOTUNE_PICK autotuner_pick

enum { AUTOTUNE_CANDIDATES = 5 }; /* the most that there are, with number 0 */
enum { AUTOTUNE_BYTES, AUTOTUNE_HALF, AUTOTUNE_BFLOAT16, AUTOTUNE_FLOAT, AUTOTUNE_DOUBLE };

typedef struct {
    size_t bytes;
    int type;         /* AUTOTUNE_BYTES is compared exactly */
    double tolerance; /* relative; 0 for the usual one of its type */
} AUTOTUNE_OUTPUT;

/* What `run` is to do. It returns the time in any unit, or -1 if it fails or has no such candidate. */
typedef struct {
    int number;           /* the candidate */
    unsigned char poison; /* first fill each output and scratch buffer with this byte */
    int launch;           /* if 0, do everything but the launches */
    void *output;         /* read the outputs into this, back to back */
} AUTOTUNE_TRIAL;

/* A device of the header. `model` is the words of its name that outlast a driver, each before a space. */
typedef struct { const char *model, *vendor; double units, gap; } autotuner_peer;
typedef int autotuner_chooser(const autotuner_device *, const double *, int, cl_uint, autotune_launch *, double *);

/* In lower case, and a space for all but letters and digits, whatever the locale. */
static inline int autotuner_letter(char c) {
    return c >= 'A' && c <= 'Z' ? c + 32 : (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') ? c : ' ';
}

static inline int autotuner_has_word(const char *text, const char *word) {
    int before = ' ', i;
    for (; *text; before = autotuner_letter(*text++))
        for (i = 0; before == ' ' && autotuner_letter(text[i]) == word[i]; i++)
            if (word[i] == ' ') return 1;
    return 0;
}

/* 0 for the same hardware. The vendor counts most, then the name, then the compute units. */
static inline double autotuner_gap(const autotuner_device *d, const autotuner_peer *peer) {
    double words = 0, missing = 0, units = peer->units ? fabs(log2((d->compute_units + 1) / (peer->units + 1))) : 0;
    const char *word;
    for (word = peer->model; *word; word = strchr(word, ' ') + 1)
        words++, missing += !autotuner_has_word(d->identity, word);
    if (words && !missing && (!peer->units || peer->units == d->compute_units)) return 0;
    return 2 * !strstr(d->identity, peer->vendor) + (words ? missing / words : 1) + units / 256;
}

/* `seen` has room for the config of each candidate. Peers are numbered from 1. */
static inline int autotuner_candidate(autotuner_chooser *choose, const autotuner_device *d, const double *size,
                                      autotuner_peer *peers, double *seen, size_t columns, int number,
                                      cl_uint step, autotune_launch *launch) {
    autotuner_peer *peer, *other;
    int first, found = 0, i;
    if (!number || !d) return choose(d, size, 0, step, launch, NULL);
    first = choose(d, size, 0, 0, launch, seen) ? 1 : 0;
    if (number > 0 && number < AUTOTUNE_CANDIDATES && (first || !strcmp(launch->match, "default"))) {
        for (peer = peers; peer->model; peer++) peer->gap = autotuner_gap(d, peer);
        for (;;) {
            double gap, *config = seen + (size_t)(found + 1) * columns;
            for (peer = other = peers; other->model; other++)
                if (other->gap < peer->gap) peer = other;
            if ((gap = peer->gap) == INFINITY) break;
            peer->gap = INFINITY;
            if (choose(d, size, (int)(peer - peers) + 1, 0, launch, config) || !strcmp(launch->match, "default")) continue;
            for (i = first; memcmp(seen + (size_t)i * columns, config, columns * sizeof *seen);) i++;
            if (i <= found || ++found < number) continue;
            if (step && choose(d, size, (int)(peer - peers) + 1, step, launch, NULL)) return -1;
            launch->match = gap > 0 ? "device" : "driver";
            return 0;
        }
    }
    memset(launch, 0, sizeof *launch);
    launch->error = "there is no candidate of that number";
    return -1;
}

static inline uint64_t autotuner_hash(uint64_t hash, const void *data, size_t bytes) {
    const unsigned char *at = (const unsigned char *)data;
    while (bytes--) hash = (hash ^ *at++) * 0x100000001B3ULL; /* FNV-1a */
    return hash;
}

/* The limits count too, as they decide which candidate has which number. */
static inline uint64_t autotuner_key(uint64_t content, const autotuner_device *d, const double *size, size_t bytes) {
    if (!d) return 0;
    const double limits[] = {d->max_work_group_size, d->items[0], d->items[1], d->items[2], d->local_mem_size,
                             d->preferred_vector_width, (double)strlen(d->nonuniform),
                             (double)d->batch_size, (double)d->batch_modifier};
    content = autotuner_hash(content, d->identity, strlen(d->identity));
    return autotuner_hash(autotuner_hash(content, limits, sizeof limits), size, bytes);
}

static inline double autotuner_element(const unsigned char *at, int type) {
    uint16_t half;
    uint32_t bits;
    float single;
    double value;
    if (type == AUTOTUNE_DOUBLE) return memcpy(&value, at, 8), value;
    if (type == AUTOTUNE_FLOAT) return memcpy(&single, at, 4), single;
    memcpy(&half, at, 2);
    if (type == AUTOTUNE_BFLOAT16) return bits = (uint32_t)half << 16, memcpy(&single, &bits, 4), single;
    bits = half >> 10 & 31, value = half & 1023;
    value = bits == 31 ? (value > 0 ? NAN : INFINITY) : bits ? ldexp(value + 1024, (int)bits - 25) : ldexp(value, -24);
    return half >> 15 ? -value : value;
}

/* The tuner's test: the tolerance is relative to each element plus the median magnitude, here rounded
 * down to a power of two. So a few huge elements hide nothing. */
static inline int autotuner_close(const unsigned char *want, const unsigned char *got, const AUTOTUNE_OUTPUT *output) {
    static const double usual[] = {0, 3e-3, 2e-2, 1e-4, 1e-10};
    const int type = output->type;
    const size_t width = type == AUTOTUNE_DOUBLE ? 8 : type == AUTOTUNE_FLOAT ? 4 : 2;
    size_t counts[2100] = {0}, count = 0, below = 0, at;
    double a, b, scale, tolerance;
    int power;
    if (!memcmp(want, got, output->bytes)) return 1;
    if (type < AUTOTUNE_HALF || type > AUTOTUNE_DOUBLE || output->bytes % width) return 0;
    for (at = 0; at < output->bytes; at += width)
        if ((a = fabs(autotuner_element(want + at, type))) > 0 && a < INFINITY) counts[ilogb(a) + 1074]++, count++;
    for (power = 0; 2 * (below += counts[power]) < count;) power++;
    scale = count ? ldexp(1, power - 1074) : 0;
    tolerance = output->tolerance > 0 ? output->tolerance : usual[type];
    for (at = 0; at < output->bytes; at += width) {
        a = autotuner_element(want + at, type), b = autotuner_element(got + at, type);
        if (a != a ? b == b : a != b && !(fabs(a) < INFINITY && fabs(a - b) <= tolerance * fabs(a) + tolerance * scale)) return 0;
    }
    return 1;
}

static inline int autotuner_agree(const unsigned char *want, const unsigned char *got, const AUTOTUNE_OUTPUT *outputs, int count) {
    for (; count > 0; want += outputs->bytes, got += outputs->bytes, outputs++, count--)
        if (!autotuner_close(want, got, outputs)) return 0;
    return 1;
}

/* Each round runs number 0 and then each candidate that is left, and checks it. The first is not timed,
 * as drivers compile at a first launch. Poisons alternate, as a right element may equal one of them. */
static inline int autotuner_pick(double (*run)(void *app, const AUTOTUNE_TRIAL *trial), void *app,
                                 const AUTOTUNE_OUTPUT *outputs, int count) {
    enum { rounds = 10, lives = 2 };
    double times[AUTOTUNE_CANDIDATES][rounds], base, taken, *sorted;
    int losses[AUTOTUNE_CANDIDATES] = {0}, left = AUTOTUNE_CANDIDATES - 1, best = -1, turn, n, i;
    unsigned char *want, *got;
    size_t bytes = 0;
    AUTOTUNE_TRIAL trial;
    for (i = 0; i < count; i++) bytes += outputs[i].bytes;
    want = (unsigned char *)malloc(bytes), got = (unsigned char *)malloc(bytes);
    if (!want || !got) goto done;
#define AUTOTUNE_TRY(which, launches, into) \
    (trial.number = which, trial.launch = launches, trial.output = memset(into, trial.poison, bytes), run(app, &trial))
    for (turn = 0; turn < rounds && left; turn++) {
        trial.poison = turn % 2 ? 0x5A : 0xFF;
        if (!((base = AUTOTUNE_TRY(0, 1, want)) >= 0)) goto done;
        /* If launching nothing passes, `run` keeps leftovers or its data shows nothing. */
        if (turn == 1 && (!(AUTOTUNE_TRY(0, 0, got) >= 0) || autotuner_agree(want, got, outputs, count))) goto done;
        for (n = 1; n < AUTOTUNE_CANDIDATES; n++) {
            if (losses[n] >= lives) continue;
            if (!((taken = AUTOTUNE_TRY(n, 1, got)) >= 0) || !autotuner_agree(want, got, outputs, count)) losses[n] = lives;
            else if (turn) {
                losses[n] += !(taken < 0.95 * base);
                for (sorted = times[n], i = turn - 1; i && sorted[i - 1] > taken; i--) sorted[i] = sorted[i - 1];
                sorted[i] = taken;
            }
            left -= losses[n] >= lives;
        }
    }
#undef AUTOTUNE_TRY
    for (best = 0, n = 1; n < AUTOTUNE_CANDIDATES; n++) /* the least median */
        if (losses[n] < lives && (!best || times[n][rounds / 2 - 1] < times[best][rounds / 2 - 1])) best = n;
done:
    free(want), free(got);
    return best;
}

#endif
